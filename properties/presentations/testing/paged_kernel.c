/* Paged decoding as a library: one query and one head for each sequence. */
#include <attncheck.h>
#include <math.h>

enum { kSize = 4 };

static void decode(const float* q, const float* k, const float* v, const int32_t* pages,
                   int32_t keys, int64_t slots, float* out) {
  double top = -INFINITY;
  double total = 0;
  double sums[kSize] = {0};
  for (int32_t key = 0; key < keys; ++key) {
    const int64_t row = (pages[key / slots] * slots + key % slots) * kSize;
    double score = 0;
    for (int c = 0; c < kSize; ++c) {
      score += (double)q[c] * k[row + c] / sqrt(kSize);
    }
    const double fade = score > top ? exp(top - score) : 1;
    top = fmax(top, score);
    total = total * fade + exp(score - top);
    for (int c = 0; c < kSize; ++c) {
      sums[c] = sums[c] * fade + exp(score - top) * v[row + c];
    }
  }
  for (int c = 0; c < kSize; ++c) {
    out[c] = keys == 0 ? 0 : (float)(sums[c] / total);
  }
}

static int run(const attncheck_call* call, void* context) {
  (void)context;
  const DLTensor* table = attncheck_input(call, "block_table");
  const DLTensor* k = attncheck_input(call, "k");
  const float* q = attncheck_input(call, "q")->data;
  const int32_t* lengths = attncheck_input(call, "kv_len")->data;
  float* out = attncheck_output(call, "out")->data;
  for (int64_t n = 0; n < table->shape[0]; ++n) {
    const int32_t* pages = (const int32_t*)table->data + n * table->shape[1];
    decode(q + n * kSize, k->data, attncheck_input(call, "v")->data, pages, lengths[n], k->shape[2],
           out + n * kSize);
  }
  return ATTNCHECK_OK;
}

const attncheck_kernel* attncheck_entry(void) {
  static const attncheck_kernel kernel = {.abi_version = ATTNCHECK_ABI_VERSION,
                                          .run = run,
                                          .variants = "softmax",
                                          .dtypes = "f32",
                                          .arguments = "block_table kv_len",
                                          .dims = "Lq=1 Hq=1 D=4 Dv=4"};
  return &kernel;
}
