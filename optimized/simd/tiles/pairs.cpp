#include "optimized/simd/tiles/pairs.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cfloat>
#include <cmath>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimized/simd/tiles/pairs.cpp"
#include <hwy/foreach_target.h>

#include "optimized/simd/tiles/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::simd::HWY_NAMESPACE {
namespace {

using Words = hn::RebindToUnsigned<Floats>;

#if HWY_TARGET == HWY_AVX3 && HWY_ARCH_X86_64

// In assembly, because Highway's AVX-512 target does not let the compiler use this extension.
struct PairStep {
  static HWY_INLINE Vector add_product(Vector left, Vector right, Vector sums) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums.raw) : "v"(left.raw), "v"(right.raw));
    return sums;
  }
};

bool can_multiply(bool /*emulate*/) {
  static const bool kHasInstruction = [] {
    unsigned eax = 0;
    unsigned ebx = 0;
    unsigned ecx = 0;
    unsigned edx = 0;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & bit_AVX512BF16) != 0;
  }();
  return kHasInstruction;
}

#else

struct PairStep {
  static HWY_NOINLINE Vector add_product(Vector left, Vector right, Vector sums) {
    uint32_t lefts[kWidth];
    uint32_t rights[kWidth];
    float results[kWidth];
    hn::StoreU(hn::BitCast(Words(), left), Words(), lefts);
    hn::StoreU(hn::BitCast(Words(), right), Words(), rights);
    store(sums, results);
    for (int64_t lane = 0; lane < kWidth; ++lane) {
      results[lane] = emulated_pair_product(lefts[lane], rights[lane], results[lane]);
    }
    return load(results);
  }
};

bool can_multiply(bool emulate) {
  return emulate;
}

#endif

// The high half of the result is the nearest bf16 number.
HWY_INLINE hn::Vec<Words> rounded_bits(const float* from) {
  const auto bits = hn::BitCast(Words(), load(from));
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
  const auto rounded = hn::Add(hn::Add(bits, odd), hn::Set(Words(), 0x7fff));
  const auto is_nan = hn::RebindMask(Words(), hn::IsNaN(load(from)));
  return hn::IfThenElse(is_nan, hn::Set(Words(), 0x7fc00000), rounded);
}

}  // namespace

bool has_pair_products(bool emulate) {
  return can_multiply(emulate);
}

void multiply_pairs(const Product& product, Upcoming upcoming) {
  multiply_in_blocks<PairStep>(product, upcoming);
}

void pair_rows(Source from, int64_t rows, int64_t columns, Target to) {
  for (int64_t row = 0; row < rows; row += 2) {
    const auto high_half = hn::Set(Words(), row + 1 < rows ? 0xffff0000 : 0);
    const float* second = from[std::min(row + 1, rows - 1)];
    for (int64_t column = 0; column < columns; column += kWidth) {
      const auto low = hn::ShiftRight<16>(rounded_bits(from[row] + column));
      const auto high = hn::And(rounded_bits(second + column), high_half);
      store(hn::BitCast(Floats(), hn::Or(low, high)), to[row / 2] + column);
    }
  }
}

bool has_subnormals(const float* pairs, int64_t count) {
  // A size less 1 is below this only from the smallest subnormal number to the largest.
  constexpr uint32_t kSubnormals = 0x7f;
  uint32_t least = kSubnormals;
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = std::bit_cast<uint32_t>(pairs[i]);
    least = std::min({least, (bits & 0x7fff) - 1, (bits >> 16 & 0x7fff) - 1});
  }
  return least < kSubnormals;
}

}  // namespace attncheck::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attncheck::simd {
namespace {

std::atomic<bool> emulates = false;

double flushed(float x) {
  return std::abs(x) < FLT_MIN ? std::copysign(0.0F, x) : x;
}

float add_flushing(float left, float right, float sum) {
  // The product is exact, and a double has so many bits that rounding the sum twice does no harm.
  const double result = flushed(left) * flushed(right) + flushed(sum);
  // x86 calls a result subnormal if it is so after rounding to 24 bits, with any exponent.
  constexpr float kLift = 0x1p64F;
  const bool is_subnormal = std::abs(static_cast<float>(result * kLift)) < FLT_MIN * kLift;
  return static_cast<float>(is_subnormal ? std::copysign(0.0, result) : result);
}

}  // namespace

HWY_EXPORT(has_pair_products);
HWY_EXPORT(multiply_pairs);
HWY_EXPORT(pair_rows);
HWY_EXPORT(has_subnormals);

bool has_pair_products() {
  return HWY_DYNAMIC_DISPATCH(has_pair_products)(emulates);
}

void emulate_pair_products(bool emulate) {
  emulates = emulate;
}

float emulated_pair_product(uint32_t left, uint32_t right, float sum) {
  const float high = add_flushing(from_bf16_bits(left >> 16), from_bf16_bits(right >> 16), sum);
  return add_flushing(from_bf16_bits(left & 0xffff), from_bf16_bits(right & 0xffff), high);
}

void multiply_pairs(const Product& product, Upcoming upcoming) {
  HWY_DYNAMIC_DISPATCH(multiply_pairs)(product, upcoming);
}

void pair_rows(Source from, int64_t rows, int64_t columns, Target to) {
  HWY_DYNAMIC_DISPATCH(pair_rows)(from, rows, columns, to);
}

bool has_subnormals(const float* pairs, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(has_subnormals)(pairs, count);
}

}  // namespace attncheck::simd
#endif
