// Element types, and conversions that round once, to nearest with ties to even.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/names.h"

namespace attncheck {

// clang-format off
enum class DType {
  f64, f32, f16, bf16, i64, i32, i16, i8, u64, u32, u16, u8, boolean,
  e4m3, e5m2, e4m3fnuz, e5m2fnuz,
  // Layouts of blocks, which a Tensor holds as u8. See core/stored/formats.h.
  q8_0, q4_0, mxfp4, nvfp4,
};
// clang-format on

inline constexpr DType kFloatTypes[] = {DType::f64, DType::f32, DType::f16, DType::bf16};

std::string name_of(DType dtype);
int64_t byte_size(DType dtype);
// Of 16 bits or more.
bool is_float(DType dtype);
bool is_integer(DType dtype);
// A type of 8 bits or fewer in which attention's inputs are stored. That includes i8.
bool is_quantized(DType dtype);

// Accepts f64, f32, f16 and bf16, and their long names such as bfloat16.
DType parse_float_type(std::string_view name);

// Accepts the quantized types too.
DType parse_stored_type(std::string_view name);
// As users write it, which for i8 is int8.
std::string stored_name_of(DType dtype);
// Every type that may have a descale.
Names stored_type_names();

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
