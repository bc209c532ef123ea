// How one stored element is read and written. Nothing here branches, so that loops vectorize.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <stdexcept>

#include "core/dtype.h"
#include "core/stored/codes.h"
#include "core/vector_loops.h"

namespace attncheck::codecs {

// The bits of the number nearest to |value| in a narrow floating format, with ties to even, and
// with as many exponent bits as it takes. Going through f32 would round twice. NaN counts as huge.
inline int64_t magnitude_bits(double value, int fraction_bits, int least_exponent) {
  constexpr int kFraction = 52;
  constexpr int64_t kBias = 1023;
  // Past every such format, and far from overflowing below.
  constexpr double kHuge = 0x1p200;
  const double size = std::abs(value) < kHuge ? std::abs(value) : kHuge;
  const int64_t least = (least_exponent + kBias) << kFraction;
  const int64_t binade = std::max(std::bit_cast<int64_t>(binade_of(size)), least);
  // Adding a number whose last bit is worth one step makes the hardware do the rounding.
  const int64_t shifter = binade + (int64_t{kFraction - fraction_bits} << kFraction);
  const int64_t steps = std::bit_cast<int64_t>(size + std::bit_cast<double>(shifter)) - shifter;
  // The leading bit of `steps`, and any carry, lands in the exponent field.
  const uint64_t exponent = static_cast<uint64_t>(binade - least) >> (kFraction - fraction_bits);
  return static_cast<int64_t>(exponent) + steps;
}

inline uint64_t sign_bit(double value) {
  return std::bit_cast<uint64_t>(value) >> 63;
}

template <int kFractionBits, int kLeastExponent>
uint16_t to_16_bits(double value) {
  constexpr int64_t kInfinity = 0x7fff >> kFractionBits << kFractionBits;
  const int64_t largest = std::isnan(value) ? kInfinity | 1 << (kFractionBits - 1) : kInfinity;
  const int64_t magnitude = std::min(magnitude_bits(value, kFractionBits, kLeastExponent), largest);
  return static_cast<uint16_t>(sign_bit(value) << 15 | magnitude);
}

template <class T>
struct Native {
  using Stored = T;
  static T load(T stored) { return stored; }
  static T store(double value) { return static_cast<T>(value); }
};

struct Half {
  using Stored = uint16_t;

  static float load(uint16_t bits) {
    const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
    const uint32_t shifted = uint32_t{bits & 0x7fffU} << 13;
    // 112 is the difference between the two exponent biases.
    const auto scaled = std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112F);
    const uint32_t not_finite = shifted >= 0x7c00U << 13 ? 0x7f800000U : 0;
    return std::bit_cast<float>(sign | scaled | not_finite);
  }

  static uint16_t store(double value) { return to_16_bits<10, -14>(value); }
};

struct Brain {
  using Stored = uint16_t;
  static float load(uint16_t bits) { return from_bf16_bits(bits); }
  static uint16_t store(double value) { return to_16_bits<7, -126>(value); }
};

struct Fp8 {
  using Stored = uint8_t;

  static const Fp8& of(DType dtype);

  float load(uint8_t bits) const { return values[bits]; }

  uint8_t store(double value) const {
    const int64_t most = std::isnan(value) ? nan_bits : overflow_bits;
    const int64_t magnitude = std::min(magnitude_bits(value, fraction_bits, least_exponent), most);
    const auto sign = static_cast<int64_t>(sign_bit(value) << 7);
    return static_cast<uint8_t>(magnitude | (magnitude == 0 ? sign & sign_of_zero : sign));
  }

  int fraction_bits;
  int least_exponent;
  // The first is just past the largest number's. 0x80, as a NaN, has no sign either way.
  int64_t overflow_bits;
  int64_t nan_bits;
  int64_t sign_of_zero;  // a mask
  const float* values;   // by their bits
};

struct Flag {
  using Stored = uint8_t;
  static bool load(uint8_t byte) { return byte != 0; }
  static uint8_t store(double value) { return value != 0 ? 1 : 0; }
};

template <class Visitor>
void with_codec(DType dtype, Visitor visit) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ in their template arguments.
  switch (dtype) {
    case DType::f64:
      return visit(Native<double>{});
    case DType::f32:
      return visit(Native<float>{});
    case DType::f16:
      return visit(Half{});
    case DType::bf16:
      return visit(Brain{});
    case DType::i64:
      return visit(Native<int64_t>{});
    case DType::i32:
      return visit(Native<int32_t>{});
    case DType::i16:
      return visit(Native<int16_t>{});
    case DType::i8:
      return visit(Native<int8_t>{});
    case DType::u64:
      return visit(Native<uint64_t>{});
    case DType::u32:
      return visit(Native<uint32_t>{});
    case DType::u16:
      return visit(Native<uint16_t>{});
    case DType::u8:
      return visit(Native<uint8_t>{});
    case DType::boolean:
      return visit(Flag{});
    case DType::e4m3:
    case DType::e5m2:
    case DType::e4m3fnuz:
    case DType::e5m2fnuz:
      return visit(Fp8::of(dtype));
    default:
      throw std::logic_error("a tensor holds blocks as u8");
  }
  // NOLINTEND(bugprone-branch-clone)
}

}  // namespace attncheck::codecs
