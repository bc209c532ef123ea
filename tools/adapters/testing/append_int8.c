/* cache_append from f32 tokens into contiguous int8 pools. */
#include <attncheck.h>
#include <math.h>

static void write_pool(const DLTensor* tokens, const DLTensor* descale, const int64_t* slots,
                       const DLTensor* pool) {
  const float reciprocal = 1 / *(const float*)descale->data;
  const int64_t heads = pool->shape[1];
  const int64_t page_size = pool->shape[2];
  const int64_t channels = pool->shape[3];
  for (int64_t row = 0; row < tokens->shape[0] * heads; ++row) {
    const int64_t slot = slots[row / heads];
    const int64_t first = (slot / page_size * heads + row % heads) * page_size + slot % page_size;
    for (int64_t c = 0; c < channels && slot >= 0; ++c) {
      const float quotient = ((const float*)tokens->data)[row * channels + c] * reciprocal;
      ((int8_t*)pool->data)[first * channels + c] =
          (int8_t)fmaxf(fminf(roundf(quotient), 127), -127);
    }
  }
}

static int run(const attncheck_call* call, void* context) {
  (void)context;
  const int64_t* slots = attncheck_input(call, "slot_mapping")->data;
  write_pool(attncheck_input(call, "k"), attncheck_input(call, "k_descale"), slots,
             attncheck_input(call, "k_cache"));
  write_pool(attncheck_input(call, "v"), attncheck_input(call, "v_descale"), slots,
             attncheck_input(call, "v_cache"));
  return ATTNCHECK_OK;
}

const attncheck_kernel* attncheck_entry(void) {
  static const attncheck_kernel kernel = {.abi_version = ATTNCHECK_ABI_VERSION,
                                          .run = run,
                                          .variants = "cache_append",
                                          .dtypes = "f32 k_cache=int8 v_cache=int8",
                                          .arguments = "k_descale v_descale"};
  return &kernel;
}
