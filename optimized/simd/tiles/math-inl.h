// Vector helpers, compiled once for each instruction set. Highway's own Exp gives 0 for NaN.
#if defined(ATTNCHECK_SIMD_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNCHECK_SIMD_MATH_INL_H
#undef ATTNCHECK_SIMD_MATH_INL_H
#else
#define ATTNCHECK_SIMD_MATH_INL_H
#endif

#include <hwy/highway.h>

#include <numbers>

#include "optimized/simd/tiles/tiles.h"

// Arrays of vectors stay in registers only if the loops over them are unrolled.
#define ATTNCHECK_UNROLL _Pragma("GCC unroll 32")

HWY_BEFORE_NAMESPACE();
namespace attncheck::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kLanes>;
using Vector = hn::Vec<Floats>;
constexpr int64_t kWidth = hn::MaxLanes(Floats());

// A product's sums, one row of its right factor and one number of its left one fill the 32 or 16
// vector registers.
constexpr int kMostRows = 6;
constexpr int kMostVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

constexpr int64_t kCacheLine = 64;

HWY_INLINE Vector splat(float value) {
  return hn::Set(Floats(), value);
}

HWY_INLINE Vector load(const float* from) {
  return hn::LoadU(Floats(), from);
}

HWY_INLINE void store(Vector vector, float* to) {
  hn::StoreU(vector, Floats(), to);
}

// The even, or odd, lanes of `low` followed by those of `high`.
#if HWY_TARGET == HWY_SCALAR
HWY_INLINE Vector evens(Vector low, Vector /*high*/) {
  return low;
}

HWY_INLINE Vector odds(Vector /*low*/, Vector high) {
  return high;
}
#else
HWY_INLINE Vector evens(Vector low, Vector high) {
  return hn::ConcatEven(Floats(), high, low);
}

HWY_INLINE Vector odds(Vector low, Vector high) {
  return hn::ConcatOdd(Floats(), high, low);
}
#endif

// exp(x) = power · (1 + excess), for x from kLowestExponent to 0.
struct ExpParts {
  Vector power;
  Vector excess;
};

// Just above ln 2^-126. Below it the power of two would be subnormal.
constexpr float kLowestExponent = -87.3F;

HWY_INLINE ExpParts exp_parts(Vector x) {
  // Adding 1.5·2^23 rounds to an integer, and 127 more leaves a biased exponent in the low bits.
  const Vector shifter = splat(0x1.8p23F + 127);
  const Vector shifted = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), shifter);
  const Vector whole = shifted - shifter;
  // ln 2 in two parts, the first so short that its product is exact.
  constexpr float kLn2High = 0x1.62ep-1F;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const Vector rest =
      hn::NegMulAdd(whole, splat(kLn2Low), hn::NegMulAdd(whole, splat(kLn2High), x));
  // A minimax fit of expm1 on ±ln(2)/2, with a relative error of 2e-8.
  Vector series = hn::MulAdd(splat(0.00138825097F), rest, splat(0.00836658105F));
  series = hn::MulAdd(series, rest, splat(0.0416672006F));
  series = hn::MulAdd(series, rest, splat(0.166665435F));
  series = hn::MulAdd(series, rest, splat(0.49999997F));
  const auto bits = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), shifted));
  return {hn::BitCast(Floats(), bits), hn::MulAdd(series, rest * rest, rest)};
}

// For x ≤ 0, -inf and NaN. A result that would be subnormal is 0.
HWY_INLINE Vector exp_of_negative(Vector x) {
  const ExpParts parts = exp_parts(x);
  return hn::IfThenZeroElse(x < splat(kLowestExponent),
                            hn::MulAdd(parts.power, parts.excess, parts.power));
}

// From expm1, so that it stays accurate relative to a small x.
HWY_INLINE Vector tanh_of(Vector x) {
  const Vector exponent = hn::Abs(x) * splat(-2);
  const Vector lowest = splat(kLowestExponent);
  const ExpParts parts = exp_parts(hn::IfThenElse(exponent < lowest, lowest, exponent));
  const Vector expm1 = hn::MulAdd(parts.power, parts.excess, parts.power - splat(1));
  return hn::CopySign(expm1 / (expm1 + splat(2)), x);
}

}  // namespace attncheck::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
