/* Causal attention from the bottom right, in f32, with the sequence before the heads in all of its
 * tensors. It declares none of that, nor that it takes only D=8,16. */
#include <attncheck.h>
#include <math.h>

enum { kWidest = 16 };

static float* row_of(const DLTensor* tensor, int64_t b, int64_t token, int64_t head) {
  const int64_t* shape = tensor->shape;
  return (float*)tensor->data + ((b * shape[1] + token) * shape[2] + head) * shape[3];
}

static double attend_row(const attncheck_call* call, int64_t b, int64_t i, int64_t h) {
  const DLTensor* q = attncheck_input(call, "q");
  const DLTensor* k = attncheck_input(call, "k");
  const DLTensor* v = attncheck_input(call, "v");
  const int64_t width = q->shape[3];
  const int64_t key_head = h * k->shape[2] / q->shape[2];
  double sums[kWidest] = {0};
  double top = -INFINITY;
  double total = 0;
  for (int64_t j = 0; j <= i + k->shape[1] - q->shape[1]; ++j) {
    double score = 0;
    for (int64_t c = 0; c < width; ++c) {
      score += (double)row_of(q, b, i, h)[c] * row_of(k, b, j, key_head)[c] / sqrt((double)width);
    }
    const double kept = exp(top - fmax(top, score));
    top = fmax(top, score);
    const double weight = exp(score - top);
    total = total * kept + weight;
    for (int64_t c = 0; c < width; ++c) {
      sums[c] = sums[c] * kept + weight * row_of(v, b, j, key_head)[c];
    }
  }
  for (int64_t c = 0; c < width; ++c) {
    row_of(attncheck_output(call, "out"), b, i, h)[c] = total > 0 ? (float)(sums[c] / total) : 0;
  }
  return top + log(total);
}

static int run(const attncheck_call* call, void* context) {
  (void)context;
  const int64_t* shape = attncheck_input(call, "q")->shape;
  if ((shape[3] != 8 && shape[3] != kWidest) || attncheck_input(call, "v")->shape[3] != shape[3]) {
    return attncheck_return(call, ATTNCHECK_UNSUPPORTED, "D is 8 or 16");
  }
  float* lse = attncheck_output(call, "lse")->data;
  for (int64_t row = 0; row < shape[0] * shape[1] * shape[2]; ++row) {
    const int64_t token = row / shape[2];
    lse[row] = (float)attend_row(call, token / shape[1], token % shape[1], row % shape[2]);
  }
  return ATTNCHECK_OK;
}

const attncheck_kernel* attncheck_entry(void) {
  static const attncheck_kernel kernel = {.abi_version = ATTNCHECK_ABI_VERSION,
                                          .run = run,
                                          .variants = "softmax",
                                          .dtypes = "f32",
                                          .outputs = "lse"};
  return &kernel;
}
