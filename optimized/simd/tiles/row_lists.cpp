// The two products of decoding, on keys and values that are listed row by row.
#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimized/simd/tiles/row_lists.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "optimized/simd/tiles/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::simd::HWY_NAMESPACE {
namespace {

// Walks through upcoming rows in a given number of steps.
class RowPrefetcher {
 public:
  RowPrefetcher(UpcomingRows upcoming, int64_t steps)
      : row_(upcoming.rows.data()),
        bytes_(upcoming.bytes),
        lines_left_(std::ssize(upcoming.rows) * blocks_of(kCacheLine, bytes_)),
        lines_per_step_(blocks_of(std::max<int64_t>(steps, 1), lines_left_)) {}

  HWY_INLINE void step() {
    for (int64_t lines = std::min(lines_per_step_, lines_left_); lines > 0; --lines) {
      hwy::Prefetch(*row_ + offset_);
      --lines_left_;
      offset_ += kCacheLine;
      if (offset_ >= bytes_) {
        offset_ = 0;
        ++row_;
      }
    }
  }

 private:
  const std::byte* const* row_;
  int64_t bytes_;
  int64_t lines_left_;
  int64_t lines_per_step_;
  int64_t offset_ = 0;
};

// Lane i of the result is the sum of the lanes of parts[i].
HWY_INLINE Vector sum_each(Vector (&parts)[kWidth]) {
  ATTNCHECK_UNROLL for (int64_t count = kWidth / 2; count > 0; count /= 2) {
    ATTNCHECK_UNROLL for (int64_t i = 0; i < count; ++i) {
      parts[i] = evens(parts[2 * i], parts[2 * i + 1]) + odds(parts[2 * i], parts[2 * i + 1]);
    }
  }
  return parts[0];
}

template <int kRows, int kVectors>
HWY_NOINLINE void weigh_block(const WeightedRows& sum, int64_t row, int64_t column,
                              RowPrefetcher& shared) {
  RowPrefetcher prefetcher = shared;
  Vector sums[kRows][kVectors];
  ATTNCHECK_UNROLL for (int r = 0; r < kRows; ++r) {
    ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = splat(0);
    }
  }
  const float* weights = sum.weights.data + row;
  for (const float* term : sum.terms) {
    ATTNCHECK_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vector weight = splat(weights[r]);
      ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = hn::MulAdd(weight, load(term + column + v * kWidth), sums[r][v]);
      }
    }
    weights += sum.weights.stride;
    prefetcher.step();
  }
  shared = prefetcher;
  const Target out = sum.out.from(row, column);
  ATTNCHECK_UNROLL for (int r = 0; r < kRows; ++r) {
    ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(sums[r][v], out[r] + v * kWidth);
    }
  }
}

// As many full blocks as fit, and then smaller ones.
template <int kRows, int kVectors>
HWY_INLINE void weigh_down(const WeightedRows& sum, int64_t row, int64_t column,
                           RowPrefetcher& prefetcher) {
  for (; row + kRows <= sum.rows; row += kRows) {
    weigh_block<kRows, kVectors>(sum, row, column, prefetcher);
  }
  if constexpr (kRows > 1) {
    weigh_down<kRows - 1, kVectors>(sum, row, column, prefetcher);
  }
}

template <int kRows, int kVectors>
HWY_INLINE void weigh_across(const WeightedRows& sum, int64_t column, RowPrefetcher& prefetcher) {
  for (; column + kVectors * kWidth <= sum.columns; column += kVectors * kWidth) {
    weigh_down<kRows, kVectors>(sum, 0, column, prefetcher);
  }
  if constexpr (kVectors > 1) {
    weigh_across<kRows, kVectors / 2>(sum, column, prefetcher);
  }
}

template <int kRows, int kVectors>
HWY_INLINE void weigh_in_blocks(const WeightedRows& sum, UpcomingRows upcoming) {
  const int64_t blocks = blocks_of(kRows, sum.rows) * blocks_of(kVectors * kWidth, sum.columns);
  RowPrefetcher prefetcher(upcoming, blocks * std::ssize(sum.terms));
  weigh_across<kRows, kVectors>(sum, 0, prefetcher);
}

}  // namespace

void dot_rows(Source left, int64_t left_rows, RowList right, int64_t depth, Target out,
              UpcomingRows upcoming) {
  const int64_t right_rows = std::ssize(right);
  RowPrefetcher prefetcher(upcoming, blocks_of(kWidth, right_rows) * left_rows * (depth / kWidth));
  for (int64_t first = 0; first < right_rows; first += kWidth) {
    // The last row stands in for those past the end.
    const float* rows[kWidth];
    for (int64_t i = 0; i < kWidth; ++i) {
      rows[i] = right[std::min(first + i, right_rows - 1)];
    }
    for (int64_t row = 0; row < left_rows; ++row) {
      Vector sums[kWidth];
      ATTNCHECK_UNROLL for (Vector& sum : sums) {
        sum = splat(0);
      }
      for (int64_t step = 0; step < depth; step += kWidth) {
        const Vector factor = load(left[row] + step);
        ATTNCHECK_UNROLL for (int64_t i = 0; i < kWidth; ++i) {
          sums[i] = hn::MulAdd(factor, load(rows[i] + step), sums[i]);
        }
        prefetcher.step();
      }
      store(sum_each(sums), out[row] + first);
    }
  }
}

void weigh_rows(const WeightedRows& sum, UpcomingRows upcoming) {
  // It takes eight independent sums to keep two units busy whose results take four cycles.
  if (sum.rows == 1) {
    weigh_in_blocks<1, 8>(sum, upcoming);
  } else {
    weigh_in_blocks<kMostRows, kMostVectors>(sum, upcoming);
  }
}

}  // namespace attncheck::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attncheck::simd {

HWY_EXPORT(dot_rows);
HWY_EXPORT(weigh_rows);

void dot_rows(Source left, int64_t left_rows, RowList right, int64_t depth, Target out,
              UpcomingRows upcoming) {
  HWY_DYNAMIC_DISPATCH(dot_rows)(left, left_rows, right, depth, out, upcoming);
}

void weigh_rows(const WeightedRows& sum, UpcomingRows upcoming) {
  HWY_DYNAMIC_DISPATCH(weigh_rows)(sum, upcoming);
}

}  // namespace attncheck::simd
#endif
