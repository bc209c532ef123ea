// The numbers that 8 or 4 bits can stand for.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace attncheck {

// A small floating format. Whole numbers are one whose binades all lie below `least_exponent`.
struct CodeGrid {
  int fraction_bits;
  int least_exponent;  // of a normal number
  double lowest;
  double largest;
  bool has_nan = false;
  bool has_infinity = false;
  bool has_negative_zero = false;

  // The gap between neighbouring codes at the size of `x`.
  double step_at(double x) const;
  // To nearest with ties to even, and without a limit.
  double round(double x) const;
  // The same, saturating. What is not finite stays so as far as the grid allows.
  double nearest(double x) const;
};

inline constexpr CodeGrid kInt8Codes = {7, 7, -128, 127};
inline constexpr CodeGrid kInt4Codes = {3, 3, -8, 7};
inline constexpr CodeGrid kE2m1Codes = {1, 0, -6, 6, false, false, true};

const CodeGrid& fp8_codes(DType dtype);

// As a cast does: what overflows becomes infinite, or NaN in a type without infinities.
uint8_t to_fp8_bits(DType dtype, double value);
float from_fp8_bits(DType dtype, uint8_t bits);

// `code` is one of kE2m1Codes.
uint8_t to_e2m1_bits(double code);
double from_e2m1_bits(uint8_t bits);

}  // namespace attncheck
