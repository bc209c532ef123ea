// A block multiplies 64×64 tiles in shared memory, each warp owning 16 rows of the result. Tiles of
// a 16-bit type go to the tensor cores, and f32 tiles to plain multiply-adds with the same layout.
#pragma once

#include <type_traits>

#include "optimized/cuda/kernels/fragments.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// Rows are padded by 16 bytes, which spreads a column over all the banks.
template <DType kType>
using Tile = std::conditional_t<kType == DType::f32, Shared<float, kTile, kTile + 4>,
                                Shared<uint16_t, kTile, kTile + 8>>;

using TileSums = Sums<kTile>;

// The part of a matrix in global memory that goes with one tile.
struct Window {
  const Array& array;
  int64_t offset;
  int64_t stride;
  int rows;
  int columns;

  ATTNCHECK_DEVICE int64_t index(int row, int column) const {
    return offset + row * stride + column;
  }
};

// The row of the tile that a lane's sums belong to.
ATTNCHECK_DEVICE int tile_row(int half) {
  return warp_index() * kStep + TileSums::row(half);
}

// Shares out a tile's octets among the block's threads, calling visit(row, column).
template <class Visit>
ATTNCHECK_DEVICE void each_octet(int rows, int columns, Visit visit) {
  constexpr int kPerRow = kTile / kOctet;
  const int column = thread_index() % kPerRow * kOctet;
  if (column < columns) {
    ATTNCHECK_KEEP_LOOP
    for (int row = thread_index() / kPerRow; row < rows; row += kThreads / kPerRow) {
      visit(row, column);
    }
  }
}

// Fills a tile from read(row, column, count), which returns an Octet, padded with zeros to whole
// steps. A barrier must follow.
template <DType kType, class Read>
ATTNCHECK_DEVICE void fill(const Tile<kType>& tile, int rows, int columns, Read read) {
  each_octet(whole_steps(rows), whole_steps(columns), [&](int row, int column) {
    const int count = row < rows ? clip(columns - column, kOctet) : 0;
    const Octet octet = count > 0 ? read(row, column, count) : Octet{};
    if constexpr (kType == DType::f32) {
      write_floats(tile.at(row, column, kOctet), octet);
    } else {
      view_as<Words>(tile.at(row, column, kOctet)) = pack_octet<kType>(octet);
    }
  });
}

// Fills a tile with change(row, column, element).
template <DType kType, class Change>
ATTNCHECK_DEVICE void stage(const Tile<kType>& tile, const Window& from, Change change) {
  fill<kType>(tile, from.rows, from.columns, [&](int row, int column, int count) {
    Octet octet = load_octet(from.array, from.index(row, column), count);
    update(octet, [&](int i, float x) { return i < count ? change(row, column + i, x) : 0; });
    return octet;
  });
}

// Fills a tile with the elements as they are. wait_for_copies() and a barrier must follow.
template <DType kType>
ATTNCHECK_DEVICE void stage_async(const Tile<kType>& tile, const Window& from) {
  if constexpr (kType != DType::f32) {
    if (from.array.dtype == kType && from.columns % kOctet == 0 && from.stride % kOctet == 0 &&
        is_whole_octet(from.array, from.offset, kOctet)) {
      each_octet(whole_steps(from.rows), whole_steps(from.columns), [&](int row, int column) {
        const bool padding = row >= from.rows || column >= from.columns;
        const int64_t index = padding ? from.offset : from.index(row, column);
        copy_async(tile.at(row, column, kOctet), address<uint16_t>(from.array, index, kOctet),
                   padding);
      });
      return;
    }
  }
  stage<kType>(tile, from, [](int, int, float x) { return x; });
}

// Fills a tile with 0 in place of NaN and Inf, which would get past a weight of 0. Returns whether
// this thread met any.
template <DType kType>
ATTNCHECK_DEVICE bool stage_finite(const Tile<kType>& tile, const Window& from) {
  bool found = false;
  stage<kType>(tile, from, [&](int, int, float x) {
    found = found || !is_finite(x);
    return is_finite(x) ? x : 0;
  });
  return found;
}

template <DType kType>
ATTNCHECK_DEVICE float element(const Tile<kType>& tile, int row, int column) {
  if constexpr (kType == DType::f32) {
    return *tile.at(row, column);
  } else {
    return widen<kType>(*tile.at(row, column));
  }
}

// The size of a product of two tiles.
struct Extent {
  int rows;
  int columns;
  int depth;
};

// Writes the sums to a tile, as far as the whole steps that cover them.
template <DType kType>
ATTNCHECK_DEVICE void put(const Tile<kType>& tile, TileSums& sums, int rows, int columns) {
  if (warp_index() * kStep >= rows) {
    return;
  }
  ATTNCHECK_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = tile_row(half);
    sums.each_pair(half, [&](int column, float left, float right) {
      if (column >= whole_steps(columns)) {
        return;
      }
      if constexpr (kType == DType::f32) {
        view_as<Vector<float, 2>>(tile.at(row, column, 2)) = {{left, right}};
      } else {
        view_as<uint32_t>(tile.at(row, column, 2)) = pack<kType>(left, right);
      }
    });
  }
}

// Hands the sums to write(row, column, count, octet), regrouped so that stores coalesce. It
// overwrites the start of shared memory, and a barrier must come before the next use of that.
template <class Write>
ATTNCHECK_DEVICE void emit(TileSums& sums, int rows, int columns, Write write) {
  const Tile<DType::f32> tile(0);
  sync_block();
  put<DType::f32>(tile, sums, rows, columns);
  sync_block();
  each_octet(rows, columns, [&](int row, int column) {
    write(row, column, clip(columns - column, kOctet), read_floats(tile.at(row, column, kOctet)));
  });
}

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

template <Sum kLeft, Sum kRight>
ATTNCHECK_DEVICE void multiply_f32(TileSums& sums, const Tile<DType::f32>& left,
                                   const Tile<DType::f32>& right, const Extent& extent) {
  const int row = tile_row(0);
  const int first = TileSums::first_column();
  if (row >= extent.rows) {
    return;
  }
  ATTNCHECK_KEEP_LOOP
  for (int depth = 0; depth < extent.depth; depth += 4) {
    const Floats upper = four_terms<kLeft>(left, row, depth);
    const Floats lower = four_terms<kLeft>(left, row + 8, depth);
    ATTNCHECK_UNROLL
    for (int g = 0; g < TileSums::kGroups; ++g) {
      if (8 * g < extent.columns) {
        const Floats even = four_terms<kRight>(right, first + 8 * g, depth);
        const Floats odd = four_terms<kRight>(right, first + 8 * g + 1, depth);
        ATTNCHECK_UNROLL
        for (int i = 0; i < 4; ++i) {
          sums.group[g][0] += upper.at[i] * even.at[i];
          sums.group[g][1] += upper.at[i] * odd.at[i];
          sums.group[g][2] += lower.at[i] * even.at[i];
          sums.group[g][3] += lower.at[i] * odd.at[i];
        }
      }
    }
  }
}

// sums += left·right, where `left` is summed over its columns.
template <DType kType, Sum kRight>
ATTNCHECK_DEVICE void multiply(TileSums& sums, const Tile<kType>& left, const Tile<kType>& right,
                               const Extent& extent) {
  if constexpr (kType == DType::f32) {
    multiply_f32<Sum::over_columns, kRight>(sums, left, right, extent);
  } else if (warp_index() * kStep < extent.rows) {
    ATTNCHECK_KEEP_LOOP
    for (int depth = 0; depth < extent.depth; depth += kStep) {
      const Operand a = left_operand(left, warp_index() * kStep, depth);
      ATTNCHECK_UNROLL
      for (int column = 0; column < kTile; column += kStep) {
        if (column < extent.columns) {
          multiply_add<kType>(sums, column, a, right_operand<kRight>(right, column, depth));
        }
      }
    }
  }
}

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
