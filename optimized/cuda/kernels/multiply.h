// A block multiplies two tiles, each warp owning 16 rows of the result. Tiles of a 16-bit type go
// to the tensor cores, and f32 tiles to plain multiply-adds whose sums have the same layout.
#pragma once

#include "optimized/cuda/kernels/tiles.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// The size of a product of two tiles.
struct Extent {
  int rows;
  int columns;
  int depth;
};

// Four terms of the sums for `places` rows or columns of the result, from `place` on. The bounds of
// all of them are checked at once.
template <Sum kSum>
class FourTerms {
 public:
  ATTNCHECK_DEVICE FourTerms(const Tile<DType::f32>& tile, int place, int places, int depth)
      : first_(kSum == Sum::over_columns ? tile.at(place, depth, (places - 1) * kFloatPitch + 4)
                                         : tile.at(depth, place, 3 * kFloatPitch + places)) {
    check_alignment(first_, kSum == Sum::over_columns ? sizeof(Floats) : sizeof(float));
  }

  ATTNCHECK_DEVICE Floats of(int64_t place) const {
    if constexpr (kSum == Sum::over_columns) {
      return *reinterpret_cast<const Floats*>(first_ + place * kFloatPitch);
    } else {
      const float* top = first_ + place;
      constexpr int64_t kPitch = kFloatPitch;
      return {{top[0], top[kPitch], top[2 * kPitch], top[3 * kPitch]}};
    }
  }

 private:
  const float* first_;
};

template <Sum kLeft, Sum kRight>
ATTNCHECK_DEVICE void multiply_f32(TileSums& sums, const Tile<DType::f32>& left,
                                   const Tile<DType::f32>& right, const Extent& extent) {
  const int row = tile_row(0);
  const int first = TileSums::first_column();
  if (row >= extent.rows) {
    return;
  }
  count_work(extent.columns * extent.depth / 8);
  with_size<kTile>(extent.columns, [&](auto columns) {
    ATTNCHECK_KEEP_LOOP
    for (int depth = 0; depth < extent.depth; depth += 4) {
      // A lane's rows lie 8 apart, and its last pair of columns starts 56 past its first.
      const FourTerms<kLeft> rows(left, row, 8 + 1, depth);
      const FourTerms<kRight> pairs(right, first, 56 + 2, depth);
      const Floats upper = rows.of(0);
      const Floats lower = rows.of(8);
      ATTNCHECK_UNROLL
      for (int64_t g = 0; g < TileSums::kGroups; ++g) {
        if (8 * g < columns) {
          add_four_terms(sums.group[g], upper.at, lower.at, pairs.of(8 * g).at,
                         pairs.of(8 * g + 1).at);
        }
      }
    }
  });
}

// sums += left·right, where `left` is summed over its columns.
template <DType kType, Sum kRight>
ATTNCHECK_DEVICE void multiply(TileSums& sums, const Tile<kType>& left, const Tile<kType>& right,
                               const Extent& extent) {
  if constexpr (kType == DType::f32) {
    multiply_f32<Sum::over_columns, kRight>(sums, left, right, extent);
  } else if (warp_index() * kStep < extent.rows) {
    with_size<kTile>(extent.columns, [&](auto columns) {
      ATTNCHECK_KEEP_LOOP
      for (int depth = 0; depth < extent.depth; depth += kStep) {
        const Operand a = left_operand(left, warp_index() * kStep, depth);
        ATTNCHECK_UNROLL
        for (int column = 0; column < kTile; column += kStep) {
          if (column < columns) {
            multiply_add<kType>(sums, column, a, right_operand<kRight>(right, column, depth));
          }
        }
      }
    });
    finish_products();
  }
}

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
