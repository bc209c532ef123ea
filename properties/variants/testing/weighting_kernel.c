/* Sigmoid attention with dropout, as a library: one head of one sequence, with 4 channels. */
#include <attncheck.h>
#include <math.h>

enum { kSize = 4 };

/* From the top bits of a linear congruential generator, whose seed is squared in first. */
static double next_uniform(uint64_t* state) {
  *state = *state * 6364136223846793005U + 1442695040888963407U;
  return (double)(*state >> 11) / 9007199254740992.0;
}

static int run(const attncheck_call* call, void* context) {
  (void)context;
  const float* q = attncheck_input(call, "q")->data;
  const float* k = attncheck_input(call, "k")->data;
  const float* v = attncheck_input(call, "v")->data;
  const int64_t length = attncheck_input(call, "k")->shape[2];
  const double rate = attncheck_parameter(call, "dropout_p")->number;
  const uint64_t seed = (uint64_t)attncheck_parameter(call, "dropout_seed")->number;
  uint64_t state = seed * (seed + 1) * 0x9e3779b97f4a7c15U;
  float* out = attncheck_output(call, "out")->data;
  for (int64_t i = 0; i < length; ++i) {
    double sums[kSize] = {0};
    for (int64_t j = 0; j < length; ++j) {
      double score = 0;
      for (int c = 0; c < kSize; ++c) {
        score += (double)q[i * kSize + c] * k[j * kSize + c] / sqrt(kSize);
      }
      const double factor = next_uniform(&state) < rate ? 0 : 1 / (1 - rate);
      for (int c = 0; c < kSize; ++c) {
        sums[c] += factor / (1 + exp(-score)) * v[j * kSize + c];
      }
    }
    for (int c = 0; c < kSize; ++c) {
      out[i * kSize + c] = (float)sums[c];
    }
  }
  return ATTNCHECK_OK;
}

const attncheck_kernel* attncheck_entry(void) {
  static const attncheck_kernel kernel = {.abi_version = ATTNCHECK_ABI_VERSION,
                                          .run = run,
                                          .variants = "softmax",
                                          .dtypes = "f32",
                                          .arguments = "dropout_p dropout_seed",
                                          .params = "weight=sigmoid",
                                          .dims = "B=1 Hq=1 D=4 Dv=4 Lk=0..40 Lq=Lk"};
  return &kernel;
}
