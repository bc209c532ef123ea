#include "core/stored/codes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace attncheck {
namespace {

// In the order of DType.
constexpr std::array<CodeGrid, 4> kFp8Grids = {{{3, -6, -448, 448, true, false, true},
                                                {2, -14, -57344, 57344, true, true, true},
                                                {3, -7, -240, 240, true, false, false},
                                                {2, -15, -57344, 57344, true, false, false}}};

size_t place_among_fp8(DType dtype) {
  return static_cast<size_t>(dtype) - static_cast<size_t>(DType::e4m3);
}

int binade_of(const CodeGrid& grid, double x) {
  const auto field = static_cast<int>((std::bit_cast<uint64_t>(x) >> 52) & 0x7ff);
  return std::max(field - 1023, grid.least_exponent);
}

// Without the sign. The leading bit of a normal number lands in the exponent field.
int magnitude_bits(const CodeGrid& grid, double code) {
  const int binades = binade_of(grid, code) - grid.least_exponent;
  return (binades << grid.fraction_bits) + static_cast<int>(std::abs(code) / grid.step_at(code));
}

double magnitude_of(const CodeGrid& grid, int bits) {
  const int binades = std::max((bits >> grid.fraction_bits) - 1, 0);
  const int steps = bits - (binades << grid.fraction_bits);
  return std::ldexp(steps, grid.least_exponent + binades - grid.fraction_bits);
}

std::array<float, 256> all_values_of(const CodeGrid& grid) {
  std::array<float, 256> values = {};
  const int past_largest = magnitude_bits(grid, grid.largest) + 1;
  for (int bits = 0; bits < 128; ++bits) {
    const bool is_infinite = grid.has_infinity && bits == past_largest;
    const double special = is_infinite ? INFINITY : NAN;
    values[bits] = static_cast<float>(bits < past_largest ? magnitude_of(grid, bits) : special);
    values[bits + 128] = -values[bits];
  }
  values[128] = grid.has_negative_zero ? values[128] : NAN;
  return values;
}

}  // namespace

double CodeGrid::step_at(double x) const {
  const int exponent = binade_of(*this, x) - fraction_bits;
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

double CodeGrid::round(double x) const {
  // Adding a number whose last bit is worth one step makes the hardware do the rounding.
  const double shifter = step_at(x) * 0x1p52;
  const double size = std::isfinite(shifter) ? (std::abs(x) + shifter) - shifter : std::abs(x);
  return size == 0 && !has_negative_zero ? 0 : std::copysign(size, x);
}

double CodeGrid::nearest(double x) const {
  if (std::isfinite(x) || (std::isinf(x) && !has_nan)) {
    return round(std::clamp(x, lowest, largest));
  }
  if (std::isinf(x) && has_infinity) {
    return x;
  }
  return has_nan ? NAN : largest;
}

const CodeGrid& fp8_codes(DType dtype) {
  return kFp8Grids.at(place_among_fp8(dtype));
}

uint8_t to_fp8_bits(DType dtype, double value) {
  const CodeGrid& grid = fp8_codes(dtype);
  const double code = grid.round(value);
  const int sign = std::signbit(code) ? 0x80 : 0;
  if (std::abs(code) <= grid.largest) {
    return sign | magnitude_bits(grid, code);
  }
  if (grid.has_infinity && !std::isnan(code)) {
    return sign | (magnitude_bits(grid, grid.largest) + 1);
  }
  return grid.has_negative_zero ? sign | 0x7f : 0x80;
}

float from_fp8_bits(DType dtype, uint8_t bits) {
  static const std::array kValues = {all_values_of(kFp8Grids[0]), all_values_of(kFp8Grids[1]),
                                     all_values_of(kFp8Grids[2]), all_values_of(kFp8Grids[3])};
  return kValues[place_among_fp8(dtype)][bits];
}

uint8_t to_e2m1_bits(double code) {
  return (std::signbit(code) ? 8 : 0) | magnitude_bits(kE2m1Codes, code);
}

double from_e2m1_bits(uint8_t bits) {
  constexpr std::array kSizes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  return (bits & 8) != 0 ? -kSizes[bits & 7] : kSizes[bits & 7];
}

}  // namespace attncheck
