#include "core/dtype.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/names.h"

namespace attncheck {
namespace {

struct TypeInfo {
  const char* name;
  int bytes;
  int fraction_bits;
  int min_exponent;  // of a normal number
};

// In the order of DType.
constexpr std::array<TypeInfo, 13> kTypes = {{{"f64", 8, 52, -1022},
                                              {"f32", 4, 23, -126},
                                              {"f16", 2, 10, -14},
                                              {"bf16", 2, 7, -126},
                                              {"i64", 8},
                                              {"i32", 4},
                                              {"i16", 2},
                                              {"i8", 1},
                                              {"u64", 8},
                                              {"u32", 4},
                                              {"u16", 2},
                                              {"u8", 1},
                                              {"bool", 1}}};

constexpr const TypeInfo& info(DType dtype) {
  return kTypes[static_cast<size_t>(dtype)];
}

constexpr int kDoubleFractionBits = 52;
constexpr int kDoubleBias = 1023;

int exponent_of(double value) {
  const auto bits = std::bit_cast<uint64_t>(value);
  return static_cast<int>((bits >> kDoubleFractionBits) & 0x7ff) - kDoubleBias;
}

double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + kDoubleBias)
                               << kDoubleFractionBits);
}

// Going through f32 would round twice, so this works on the double itself.
template <DType kType>
uint16_t to_16_bits(double value) {
  constexpr int kFraction = info(kType).fraction_bits;
  constexpr int kMinExponent = info(kType).min_exponent;
  constexpr int kInfinity = 0x7fff >> kFraction << kFraction;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) {
    return static_cast<uint16_t>(sign | kInfinity | 1 << (kFraction - 1));
  }
  const int exponent = std::max(exponent_of(value), kMinExponent);
  if (exponent > 1 - kMinExponent) {
    return static_cast<uint16_t>(sign | kInfinity);
  }
  // Adding a number whose last bit is worth one step makes the hardware do the rounding.
  const double shifter = power_of_two(exponent - kFraction + kDoubleFractionBits);
  const auto steps =
      std::bit_cast<uint64_t>(std::abs(value) + shifter) - std::bit_cast<uint64_t>(shifter);
  // The leading bit of `steps`, and any carry, lands in the exponent field.
  const int magnitude = ((exponent - kMinExponent) << kFraction) + static_cast<int>(steps);
  return static_cast<uint16_t>(sign | magnitude);
}

}  // namespace

std::string name_of(DType dtype) {
  return info(dtype).name;
}

int64_t byte_size(DType dtype) {
  return info(dtype).bytes;
}

bool is_float(DType dtype) {
  return info(dtype).fraction_bits > 0;
}

DType parse_float_type(std::string_view name) {
  const Names spellings[] = {{"f64", "fp64", "float64"},
                             {"f32", "fp32", "float32"},
                             {"f16", "fp16", "float16"},
                             {"bf16", "bfloat16"}};
  for (const DType dtype : kFloatTypes) {
    if (contains(spellings[static_cast<size_t>(dtype)], name)) {
      return dtype;
    }
  }
  refuse_unknown("dtype", name, {"f64", "f32", "f16", "bf16"});
}

DType accumulator_type(DType storage) {
  return storage == DType::f64 ? DType::f64 : DType::f32;
}

uint16_t to_f16_bits(double value) {
  return to_16_bits<DType::f16>(value);
}

uint16_t to_bf16_bits(double value) {
  return to_16_bits<DType::bf16>(value);
}

float from_f16_bits(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  const uint32_t shifted = uint32_t{bits & 0x7fffU} << 13;
  if ((bits & 0x7c00) == 0x7c00) {
    return std::bit_cast<float>(sign | 0x7f800000U | shifted);
  }
  // 112 is the difference between the two exponent biases.
  return std::bit_cast<float>(sign | shifted) * 0x1p112F;
}

double round_to(DType dtype, double value) {
  switch (dtype) {
    case DType::f32:
      return static_cast<float>(value);
    case DType::f16:
      return from_f16_bits(to_f16_bits(value));
    case DType::bf16:
      return from_bf16_bits(to_bf16_bits(value));
    default:
      return value;
  }
}

double ulp_of(DType dtype, double value) {
  const TypeInfo& type = info(dtype);
  const int exponent = std::clamp(exponent_of(value), type.min_exponent, 1 - type.min_exponent);
  return power_of_two(exponent) * power_of_two(-type.fraction_bits);
}

}  // namespace attncheck
