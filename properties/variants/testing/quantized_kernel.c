/* A library that declares an e4m3 cache, and returns the one value of a case with one key. */
#include <attncheck.h>
#include <math.h>

static float from_e4m3(uint8_t byte) {
  const int exponent = byte >> 3 & 15;
  const int digits = exponent == 0 ? 2 * (byte & 7) : 8 + (byte & 7);
  const float size = (byte & 127) == 127 ? NAN : ldexpf((float)digits, exponent - 10);
  return byte > 127 ? -size : size;
}

static int run(const attncheck_call* call, void* context) {
  const DLTensor* v = attncheck_input(call, "v");
  const DLTensor* descale = attncheck_input(call, "v_descale");
  const DLTensor* out = attncheck_output(call, "out");
  (void)context;
  if (v->dtype.code != ATTNCHECK_E4M3 || v->dtype.bits != 8 || descale == NULL) {
    return attncheck_return(call, ATTNCHECK_FAILED, "expected e4m3 with a descale");
  }
  for (int64_t i = 0; i < v->shape[0] * v->shape[3]; ++i) {
    ((float*)out->data)[i] = from_e4m3(((const uint8_t*)v->data)[i]) * *(const float*)descale->data;
  }
  return ATTNCHECK_OK;
}

const attncheck_kernel* attncheck_entry(void) {
  static const attncheck_kernel kernel = {.abi_version = ATTNCHECK_ABI_VERSION,
                                          .run = run,
                                          .variants = "softmax",
                                          .dtypes = "f32 k=e4m3 v=e4m3",
                                          .arguments = "scale v_descale",
                                          .dims = "Hq=1 Hkv=1 Lq=1 Lk=1"};
  return &kernel;
}
