// Matrix products.
#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimized/simd/tiles/product.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "optimized/simd/tiles/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::simd::HWY_NAMESPACE {
namespace {

// Walks through upcoming memory in a given number of steps. With none it stays on `idle`, which
// costs less than a branch would.
struct Prefetcher {
  Prefetcher(Upcoming upcoming, int64_t steps, const void* idle)
      : next(upcoming.bytes > 0 ? upcoming.data : static_cast<const std::byte*>(idle)),
        stride(upcoming.bytes > 0
                   ? std::min(upcoming.bytes / std::max<int64_t>(steps, 1), kCacheLine)
                   : 0) {}

  HWY_INLINE void step() {
    hwy::Prefetch(next);
    next += stride;
  }

  const std::byte* next;
  int64_t stride;
};

template <int kRows, int kVectors>
HWY_NOINLINE void multiply_block(const Product& product, int64_t row, int64_t column,
                                 Prefetcher& shared) {
  Prefetcher prefetcher = shared;
  Vector sums[kRows][kVectors];
  ATTNCHECK_UNROLL for (int r = 0; r < kRows; ++r) {
    ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = splat(0);
    }
  }
  const float* left = product.left.data + row * product.left.row_stride;
  const float* right = product.right.data + column;
  for (int64_t step = product.depth; step > 0; --step) {
    Vector terms[kVectors];
    ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
      terms[v] = load(right + v * kWidth);
    }
    ATTNCHECK_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vector factor = splat(left[r * product.left.row_stride]);
      ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = hn::MulAdd(factor, terms[v], sums[r][v]);
      }
    }
    left += product.left.depth_stride;
    right += product.right.stride;
    prefetcher.step();
  }
  shared = prefetcher;
  if (product.addend.data != nullptr) {
    const Source addend = product.addend.from(row, column);
    const float* scales = product.addend_scales;
    ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vector scale = scales != nullptr ? load(scales + column + v * kWidth) : splat(1);
      ATTNCHECK_UNROLL for (int r = 0; r < kRows; ++r) {
        sums[r][v] = hn::MulAdd(load(addend[r] + v * kWidth), scale, sums[r][v]);
      }
    }
  }
  const Target out = product.out.from(row, column);
  ATTNCHECK_UNROLL for (int r = 0; r < kRows; ++r) {
    ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(sums[r][v], out[r] + v * kWidth);
    }
  }
}

// As many full blocks as fit, and then one smaller block.
template <int kRows, int kVectors>
HWY_INLINE void multiply_rows(const Product& product, int64_t row, int64_t column,
                              Prefetcher& prefetcher) {
  for (; row + kRows <= product.rows; row += kRows) {
    multiply_block<kRows, kVectors>(product, row, column, prefetcher);
  }
  if constexpr (kRows > 1) {
    multiply_rows<kRows - 1, kVectors>(product, row, column, prefetcher);
  }
}

template <int kVectors>
HWY_INLINE void multiply_columns(const Product& product, int64_t column, Prefetcher& prefetcher) {
  for (; column + kVectors * kWidth <= product.columns; column += kVectors * kWidth) {
    multiply_rows<kMostRows, kVectors>(product, 0, column, prefetcher);
  }
  if constexpr (kVectors > 1) {
    multiply_columns<kVectors - 1>(product, column, prefetcher);
  }
}

}  // namespace

void multiply(const Product& product, Upcoming upcoming) {
  const int64_t blocks =
      blocks_of(kMostRows, product.rows) * blocks_of(kMostVectors * kWidth, product.columns);
  Prefetcher prefetcher(upcoming, blocks * product.depth, &product);
  multiply_columns<kMostVectors>(product, 0, prefetcher);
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
