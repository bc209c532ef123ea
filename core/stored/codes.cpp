#include "core/stored/codes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "core/codecs.h"
#include "core/stored/code_rows.h"
#include "core/vector_loops.h"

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

double with_exponent(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

int magnitude_bits(const CodeGrid& grid, double code) {
  return static_cast<int>(codecs::magnitude_bits(code, grid.fraction_bits, grid.least_exponent));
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

codecs::Fp8 codec_for(size_t place) {
  static const std::array kValues = {all_values_of(kFp8Grids[0]), all_values_of(kFp8Grids[1]),
                                     all_values_of(kFp8Grids[2]), all_values_of(kFp8Grids[3])};
  const CodeGrid& grid = kFp8Grids[place];
  return {.fraction_bits = grid.fraction_bits,
          .least_exponent = grid.least_exponent,
          .overflow_bits = magnitude_bits(grid, grid.largest) + 1,
          .nan_bits = grid.has_negative_zero ? 0x7f : 0x80,
          .sign_of_zero = grid.has_negative_zero ? 0x80 : 0,
          .values = kValues[place].data()};
}

// Takes the grid by value, so that the compiler sees that the loop leaves it alone.
void round_finite_values(CodeGrid grid, std::span<double> values) {
  for (double& value : values) {
    const double raised = value < grid.lowest ? grid.lowest : value;
    value = grid.round(raised > grid.largest ? grid.largest : raised);
  }
}

}  // namespace

double CodeGrid::step_at(double x) const {
  // Infinity and NaN count as 2^1024.
  const double binade = std::max(binade_of(x), with_exponent(least_exponent));
  return std::bit_cast<double>(std::bit_cast<int64_t>(binade) - (int64_t{fraction_bits} << 52));
}

double CodeGrid::round(double x) const {
  // Adding a number whose last bit is worth one step makes the hardware do the rounding.
  const double shifter = step_at(x) * 0x1p52;
  const double size = shifter < INFINITY ? (std::abs(x) + shifter) - shifter : std::abs(x);
  // −0 + 0 is 0.
  return std::copysign(size, x) + (has_negative_zero ? -0.0 : 0.0);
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

void move_to_nearest_codes(const CodeGrid& grid, std::span<double> values) {
  if (vectorized([values] { return all_finite(values); })) {
    vectorized([&] { round_finite_values(grid, values); });
    return;
  }
  for (double& value : values) {
    value = grid.nearest(value);
  }
}

const codecs::Fp8& codecs::Fp8::of(DType dtype) {
  static const std::array kCodecs = {codec_for(0), codec_for(1), codec_for(2), codec_for(3)};
  return kCodecs[place_among_fp8(dtype)];
}

uint8_t to_fp8_bits(DType dtype, double value) {
  return codecs::Fp8::of(dtype).store(value);
}

float from_fp8_bits(DType dtype, uint8_t bits) {
  return codecs::Fp8::of(dtype).load(bits);
}

uint8_t to_e2m1_bits(double code) {
  return codecs::sign_bit(code) << 3 | magnitude_bits(kE2m1Codes, code);
}

double from_e2m1_bits(uint8_t bits) {
  constexpr std::array kSizes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  return (bits & 8) != 0 ? -kSizes[bits & 7] : kSizes[bits & 7];
}

}  // namespace attncheck
