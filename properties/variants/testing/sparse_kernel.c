/* Block-sparse attention in chunks, as a library: one head of one sequence, with 4 channels. */
#include <attncheck.h>
#include <math.h>

enum { kSize = 4 };

static int run(const attncheck_call* call, void* context) {
  (void)context;
  const DLTensor* blocks = attncheck_input(call, "block_mask");
  const attncheck_param* block_size = attncheck_parameter(call, "block_size");
  const attncheck_param* chunk = attncheck_parameter(call, "attention_chunk");
  const float* q = attncheck_input(call, "q")->data;
  const float* k = attncheck_input(call, "k")->data;
  const float* v = attncheck_input(call, "v")->data;
  const int64_t length = attncheck_input(call, "k")->shape[2];
  const int64_t side = blocks ? (int64_t)block_size->number : 1;
  const int64_t reach = chunk ? (int64_t)chunk->number : length;
  float* out = attncheck_output(call, "out")->data;
  for (int64_t i = 0; i < length; ++i) {
    double top = -INFINITY;
    double total = 0;
    double sums[kSize] = {0};
    for (int64_t j = i / reach * reach; j < length && j / reach == i / reach; ++j) {
      if (blocks && !((const uint8_t*)blocks->data)[i / side * blocks->shape[3] + j / side]) {
        continue;
      }
      double score = 0;
      for (int c = 0; c < kSize; ++c) {
        score += (double)q[i * kSize + c] * k[j * kSize + c] / sqrt(kSize);
      }
      const double fade = score > top ? exp(top - score) : 1;
      top = fmax(top, score);
      total = total * fade + exp(score - top);
      for (int c = 0; c < kSize; ++c) {
        sums[c] = sums[c] * fade + exp(score - top) * v[j * kSize + c];
      }
    }
    for (int c = 0; c < kSize; ++c) {
      out[i * kSize + c] = total == 0 ? 0 : (float)(sums[c] / total);
    }
  }
  return ATTNCHECK_OK;
}

const attncheck_kernel* attncheck_entry(void) {
  static const attncheck_kernel kernel = {.abi_version = ATTNCHECK_ABI_VERSION,
                                          .run = run,
                                          .variants = "softmax",
                                          .dtypes = "f32",
                                          .arguments = "block_mask block_size attention_chunk",
                                          .dims = "B=1 Hq=1 D=4 Dv=4 Lk=0..300 Lq=Lk"};
  return &kernel;
}
