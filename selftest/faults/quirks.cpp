#include "selftest/faults/quirks.h"

#include <algorithm>

namespace attncheck::faults {

float truncated_to(DType dtype, float x) {
  if (!std::isfinite(x)) {
    return x;
  }
  if (byte_size(dtype) == 2 && std::abs(x) >= 0x1p-14F && std::abs(x) < 0x1p16F) {
    const int dropped = dtype == DType::bf16 ? 16 : 13;
    return std::bit_cast<float>(std::bit_cast<uint32_t>(x) >> dropped << dropped);
  }
  const double step = ulp_of(dtype, x);
  return static_cast<float>(round_to(dtype, std::trunc(x / step) * step));
}

float cubic_exp2(float x) {
  // The coefficients and the clamp are FlashAttention 4's.
  const float clamped = std::max(x, -127.0F);
  const float whole = std::floor(clamped);
  const float t = clamped - whole;
  return std::exp2(whole) * (1 + t * (0.69514614F + t * (0.22756439F + t * 0.07711909F)));
}

}  // namespace attncheck::faults
