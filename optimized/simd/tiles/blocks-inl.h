// A matrix product, a block of registers at a time. Compiled once for each instruction set.
#if defined(ATTNCHECK_SIMD_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNCHECK_SIMD_BLOCKS_INL_H
#undef ATTNCHECK_SIMD_BLOCKS_INL_H
#else
#define ATTNCHECK_SIMD_BLOCKS_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>

#include "optimized/simd/tiles/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::simd::HWY_NAMESPACE {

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

template <class Step, int kRows, int kVectors>
HWY_NOINLINE void multiply_block(const Product& product, int64_t row, int64_t column,
                                 Prefetcher& shared) {
  Prefetcher prefetcher = shared;
  Vector sums[kRows][kVectors];
  ATTNCHECK_UNROLL for (int r = 0; r < kRows; ++r) {
    ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = splat(0);
    }
  }
  int64_t left_offsets[kRows];
  ATTNCHECK_UNROLL for (int r = 0; r < kRows; ++r) {
    const int64_t own = product.left_rows != nullptr ? product.left_rows[row + r] : row + r;
    left_offsets[r] = own * product.left.row_stride;
  }
  const float* left = product.left.data;
  const float* right = product.right.data + column;
  for (int64_t step = product.depth; step > 0; --step) {
    Vector terms[kVectors];
    ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
      terms[v] = load(right + v * kWidth);
    }
    ATTNCHECK_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vector factor = splat(left[left_offsets[r]]);
      ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = Step::add_product(factor, terms[v], sums[r][v]);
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
  const Target out = product.out;
  float* const* out_rows = product.out_rows;
  const int64_t ahead = product.ahead;
  ATTNCHECK_UNROLL for (int r = 0; r < kRows; ++r) {
    float* to = (out_rows != nullptr ? out_rows[row + r] : out[row + r]) + column;
    ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(sums[r][v], to + v * kWidth);
      if (out_rows != nullptr && v * kWidth % kLanes == 0) {
        hwy::Prefetch(to + v * kWidth + ahead);
      }
    }
  }
}

// As many full blocks as fit, and then one smaller block.
template <class Step, int kRows, int kVectors>
HWY_INLINE void multiply_rows(const Product& product, int64_t row, int64_t column,
                              Prefetcher& prefetcher) {
  for (; row + kRows <= product.rows; row += kRows) {
    multiply_block<Step, kRows, kVectors>(product, row, column, prefetcher);
  }
  if constexpr (kRows > 1) {
    multiply_rows<Step, kRows - 1, kVectors>(product, row, column, prefetcher);
  }
}

template <class Step, int kVectors>
HWY_INLINE void multiply_columns(const Product& product, int64_t column, Prefetcher& prefetcher) {
  for (; column + kVectors * kWidth <= product.columns; column += kVectors * kWidth) {
    multiply_rows<Step, kMostRows, kVectors>(product, 0, column, prefetcher);
  }
  if constexpr (kVectors > 1) {
    multiply_columns<Step, kVectors - 1>(product, column, prefetcher);
  }
}

// Step::add_product(left, right, sums) takes one step of the depth.
template <class Step>
HWY_INLINE void multiply_in_blocks(const Product& product, Upcoming upcoming) {
  const int64_t blocks =
      blocks_of(kMostRows, product.rows) * blocks_of(kMostVectors * kWidth, product.columns);
  Prefetcher prefetcher(upcoming, blocks * product.depth, &product);
  multiply_columns<Step, kMostVectors>(product, 0, prefetcher);
}

}  // namespace attncheck::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
