// Element types, and conversions that round once, to nearest with ties to even.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace attncheck {

enum class DType { f64, f32, f16, bf16, i64, i32, i16, i8, u64, u32, u16, u8, boolean };

inline constexpr DType kFloatTypes[] = {DType::f64, DType::f32, DType::f16, DType::bf16};

std::string name_of(DType dtype);
int64_t byte_size(DType dtype);
bool is_float(DType dtype);

// Accepts f64, f32, f16 and bf16, and their long names such as bfloat16.
DType parse_float_type(std::string_view name);

// The type of sums, states and `lse` for a storage type.
DType accumulator_type(DType storage);

uint16_t to_f16_bits(double value);
uint16_t to_bf16_bits(double value);
float from_f16_bits(uint16_t bits);

inline float from_bf16_bits(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

// The value of a floating type that is nearest to `value`.
double round_to(DType dtype, double value);

// The gap between neighbouring values of a floating type at the size of `value`.
double ulp_of(DType dtype, double value);

}  // namespace attncheck
