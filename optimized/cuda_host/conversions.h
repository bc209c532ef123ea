// A GPU's conversions between f32 and the 16-bit types. They are inline, and widen() has no branch,
// since the shim does little else.
#pragma once

#include <bit>
#include <cstdint>

#include "core/dtype.h"

namespace attncheck::cuda::host {

// What turns an f16's exponent into an f32's, at its place in the latter.
inline constexpr uint32_t kBiasGap = uint32_t{127 - 15} << 23;
inline constexpr uint32_t kF32Infinity = 0x7f800000;
inline constexpr float kLeastNormalF16 = 0x1p-14F;

template <DType kType>
inline float widen(uint16_t bits) {
  if constexpr (kType == DType::bf16) {
    return from_bf16_bits(bits);
  } else {
    const uint32_t exponent = bits & 0x7c00U;
    const uint32_t if_special = exponent == 0x7c00U ? ~0U : 0;
    const uint32_t if_subnormal = exponent == 0 ? ~0U : 0;
    // A subnormal is read as if it had the least normal exponent, and then loses its leading 1.
    const uint32_t lead = std::bit_cast<uint32_t>(kLeastNormalF16) & if_subnormal;
    const uint32_t moved = ((bits & 0x7fffU) << 13) + kBiasGap + (if_subnormal & 1U << 23);
    const float size =
        std::bit_cast<float>(moved | (if_special & kF32Infinity)) - std::bit_cast<float>(lead);
    return std::bit_cast<float>(std::bit_cast<uint32_t>(size) | (bits & 0x8000U) << 16);
  }
}

// Drops the lowest bits, rounding to nearest with ties to even.
inline uint32_t rounded_shift(uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

template <DType kType>
inline uint32_t narrow(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t size = bits & 0x7fffffff;
  if (size > kF32Infinity) {
    return 0x7fff;  // the one NaN that cvt gives
  }
  if constexpr (kType == DType::bf16) {
    return rounded_shift(bits, 16);
  } else {
    const uint32_t sign = bits >> 16 & 0x8000;
    if (size < std::bit_cast<uint32_t>(kLeastNormalF16)) {
      // Beside 0.5, f32 has the steps of an f16 subnormal, so the addition rounds it.
      const float shifted = std::bit_cast<float>(size) + 0.5F;
      return sign | (std::bit_cast<uint32_t>(shifted) - std::bit_cast<uint32_t>(0.5F));
    }
    const uint32_t rounded = rounded_shift(size - kBiasGap, 13);
    return sign | (rounded < 0x7c00 ? rounded : 0x7c00);
  }
}

template <DType kType>
inline uint32_t pack(float low, float high) {
  return narrow<kType>(low) | narrow<kType>(high) << 16;
}

}  // namespace attncheck::cuda::host
