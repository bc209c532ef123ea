// What the sweeps that work in f32 share. Compiled once for each instruction set.
#if defined(ATTNCHECK_FAST_SINGLES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNCHECK_FAST_SINGLES_INL_H
#undef ATTNCHECK_FAST_SINGLES_INL_H
#else
#define ATTNCHECK_FAST_SINGLES_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "reference/fast/score_model-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::reference::fast::HWY_NAMESPACE {

using Narrow = hn::Vec<Floats>;
using PerQuery32 = std::array<float, kPanelWidth>;

// f32 holds the squares of sizes between these, and their products with any weight that counts.
constexpr double kLeastSize = 0x1p-30;
constexpr double kLargestSize = 0x1p20;
// A smaller weight is taken for this one, and each is lifted before it is squared.
constexpr double kLeastWeight = 0x1p-48;
constexpr double kLeastExponent = -48 * std::numbers::ln2;
constexpr double kLift = 0x1p36;
// Beside any δ or weight that counts, this is nothing, and its products would be subnormal.
constexpr double kNothing = 0x1p-80;

// Whether it is a full panel of moderate numbers, with no option that only the wide sweep has.
inline bool fits_f32(const SweepInput& in) {
  const auto is_moderate = [](const Moments& matrix) {
    return matrix.least > kLeastSize && matrix.largest < kLargestSize;
  };
  const bool is_plain_enough = !in.modify && !in.factors && in.least_term + in.least_weight == 0;
  // Arithmetic finer than f32 has errors that f32 cannot square.
  const bool rounds_coarsely = in.errors.plain > kLeastSize;
  if (!in.rounding || in.width != kPanelWidth || !is_plain_enough || !rounds_coarsely) {
    return false;
  }
  Vec largest = all(std::abs(in.base));
  for (int64_t at = 0; at < in.k.columns * kPanelWidth; at += kLanes) {
    largest = hn::Max(largest, hn::Abs(get(in.queries + at)));
  }
  return is_moderate(in.k) && is_moderate(in.v) &&
         hn::AllTrue(Doubles(), largest < all(kLargestSize));
}

HWY_INLINE Narrow narrow(double value) {
  return hn::Set(Floats(), static_cast<float>(value));
}

HWY_INLINE Narrow load(const float* place) {
  return hn::LoadU(Floats(), place);
}

HWY_INLINE void store(Narrow value, float* place) {
  hn::StoreU(value, Floats(), place);
}

HWY_INLINE Narrow narrowed(const double* values) {
  float lanes[kFloatLanes];
  std::copy_n(values, kFloatLanes, lanes);
  return load(lanes);
}

// For x up to 80, to two roundings. It is at least kLeastWeight.
HWY_INLINE Narrow raised_exp(Narrow x) {
  // Adding this leaves the nearest integer in the lowest bits.
  constexpr double kRounder = 0x1.8p23;
  // ln 2 in two parts. The first has 16 bits, so its product with that integer is exact.
  constexpr double kLogHigh = 0x1.62e4p-1;
  constexpr double kLogLow = std::numbers::ln2 - kLogHigh;
  // Taylor's series to y⁷, which is off by 2⁻²⁷ for |y| ≤ ln(2)/2.
  constexpr double kFactorials[] = {5040, 720, 120, 24, 6, 2, 1, 1};
  const Narrow bounded = hn::Max(x, narrow(kLeastExponent));
  const Narrow marked = hn::MulAdd(bounded, narrow(std::numbers::log2e), narrow(kRounder));
  const Narrow twos = marked - narrow(kRounder);
  const Narrow y =
      hn::NegMulAdd(twos, narrow(kLogLow), hn::NegMulAdd(twos, narrow(kLogHigh), bounded));
  Narrow series = narrow(1 / kFactorials[0]);
#pragma GCC unroll 8
  for (size_t step = 1; step < std::size(kFactorials); ++step) {
    series = hn::MulAdd(series, y, narrow(1 / kFactorials[step]));
  }
  const hn::RebindToUnsigned<Floats> bits;
  const auto power = hn::ShiftLeft<23>(hn::BitCast(bits, marked));
  return hn::BitCast(Floats(), hn::BitCast(bits, series) + power);
}

inline void split_sizes(const float* values, int64_t count, float* sizes, float* squares) {
  int64_t i = 0;
  for (; i + kFloatLanes <= count; i += kFloatLanes) {
    const Narrow value = load(values + i);
    store(hn::Abs(value), sizes + i);
    store(value * value, squares + i);
  }
  for (; i < count; ++i) {
    sizes[i] = std::abs(values[i]);
    squares[i] = values[i] * values[i];
  }
}

// Adds a tile's valuesᵀ·factors to the panel `sums`. `of_tile` is room for one such panel.
inline void add_in_f32(const StridedOf<float>& values, const float* factors, float* of_tile,
                       double* sums) {
  multiply_panel(values.transposed(), factors, kPanelWidth, of_tile, Into::overwrite);
  const int64_t size = values.columns * kPanelWidth;
#pragma GCC unroll 4
  for (int64_t i = 0; i < size; i += kLanes) {
    put(get(of_tile + i) + get(sums + i), sums + i);
  }
}

}  // namespace attncheck::reference::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
