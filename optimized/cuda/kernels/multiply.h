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

// Four terms of the sum for one row or column of the result.
template <Sum kSum>
ATTNCHECK_DEVICE Floats four_terms(const Tile<DType::f32>& tile, int place, int depth) {
  if constexpr (kSum == Sum::over_columns) {
    return view_as<Floats>(tile.at(place, depth, 4));
  } else {
    return {{*tile.at(depth, place), *tile.at(depth + 1, place), *tile.at(depth + 2, place),
             *tile.at(depth + 3, place)}};
  }
}

ATTNCHECK_DEVICE void add_four_terms(float (&sums)[4], const Floats& upper, const Floats& lower,
                                     const Floats& even, const Floats& odd) {
  ATTNCHECK_UNROLL
  for (int i = 0; i < 4; ++i) {
    sums[0] += upper.at[i] * even.at[i];
    sums[1] += upper.at[i] * odd.at[i];
    sums[2] += lower.at[i] * even.at[i];
    sums[3] += lower.at[i] * odd.at[i];
  }
}

template <Sum kLeft, Sum kRight>
ATTNCHECK_DEVICE void multiply_f32(TileSums& sums, const Tile<DType::f32>& left,
                                   const Tile<DType::f32>& right, const Extent& extent) {
  const int row = tile_row(0);
  const int first = TileSums::first_column();
  if (row >= extent.rows) {
    return;
  }
  with_size<kTile>(extent.columns, [&](auto columns) {
    ATTNCHECK_KEEP_LOOP
    for (int depth = 0; depth < extent.depth; depth += 4) {
      const Floats upper = four_terms<kLeft>(left, row, depth);
      const Floats lower = four_terms<kLeft>(left, row + 8, depth);
      ATTNCHECK_UNROLL
      for (int g = 0; g < TileSums::kGroups; ++g) {
        if (8 * g < columns) {
          add_four_terms(sums.group[g], upper, lower,
                         four_terms<kRight>(right, first + 8 * g, depth),
                         four_terms<kRight>(right, first + 8 * g + 1, depth));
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
  }
}

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
