// Matrix products.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimized/simd/tiles/product.cpp"
#include <hwy/foreach_target.h>

#include "optimized/simd/tiles/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::simd::HWY_NAMESPACE {
namespace {

struct FloatStep {
  static HWY_INLINE Vector add_product(Vector left, Vector right, Vector sums) {
    return hn::MulAdd(left, right, sums);
  }
};

}  // namespace

void multiply(const Product& product, Upcoming upcoming) {
  multiply_in_blocks<FloatStep>(product, upcoming);
}

double multiply_add_burst(int64_t rounds) {
  // Enough independent chains for two units with a latency of up to six cycles.
  constexpr int kChains = 12;
  Vector sums[kChains];
  ATTNCHECK_UNROLL for (int i = 0; i < kChains; ++i) {
    sums[i] = splat(static_cast<float>(i));
  }
  volatile float opaque = 0.5F;
  const Vector factor = splat(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
    ATTNCHECK_UNROLL for (Vector& sum : sums) {
      sum = hn::MulAdd(sum, factor, factor);
    }
  }
  ATTNCHECK_UNROLL for (const Vector& sum : sums) {
    opaque = hn::GetLane(sum);
  }
  return 2.0 * kChains * kWidth * rounds;
}

const char* target_name() {
  return hwy::TargetName(HWY_TARGET);
}

}  // namespace attncheck::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attncheck::simd {

HWY_EXPORT(multiply);
HWY_EXPORT(multiply_add_burst);
HWY_EXPORT(target_name);

void multiply(const Product& product, Upcoming upcoming) {
  HWY_DYNAMIC_DISPATCH(multiply)(product, upcoming);
}

double multiply_add_burst(int64_t rounds) {
  return HWY_DYNAMIC_DISPATCH(multiply_add_burst)(rounds);
}

const char* target_name() {
  return HWY_DYNAMIC_DISPATCH(target_name)();
}

}  // namespace attncheck::simd
#endif
