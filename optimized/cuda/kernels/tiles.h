// 64×64 tiles in shared memory, and how a block moves them from and to global memory.
#pragma once

#include <type_traits>

#include "optimized/cuda/kernels/fragments.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// Rows are padded by 16 bytes, which spreads a column over all the banks.
inline constexpr int kFloatPitch = kTile + 4;

template <DType kType>
using Tile = std::conditional_t<kType == DType::f32, Shared<float, kTile, kFloatPitch>,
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

  ATTNCHECK_DEVICE bool is_whole_octets() const {
    return columns % kOctet == 0 && stride % kOctet == 0 && is_whole_octet(array, offset, kOctet);
  }
};

// The row of the tile that a lane's sums belong to.
ATTNCHECK_DEVICE int tile_row(int half) {
  return warp_index() * kStep + TileSums::row(half);
}

// A block covers a tile in four passes, with one octet per thread in each.
inline constexpr int kRowsPerPass = kThreads * kOctet / kTile;
inline constexpr int kPasses = kTile / kRowsPerPass;

// This thread's octet in the first pass over rows of kColumns.
template <int kColumns>
struct FirstOctet {
  int thread = fresh_thread_index();
  int row = thread / (kColumns / kOctet);
  int column = thread % (kColumns / kOctet) * kOctet;
};

// Calls visit(row, column) for this thread's octets.
template <int kColumns = kTile, class Visit>
ATTNCHECK_DEVICE void each_octet(int rows, int columns, Visit visit) {
  const FirstOctet<kColumns> first;
  if (first.column < columns) {
    ATTNCHECK_KEEP_LOOP
    for (int row = first.row; row < rows; row += kThreads * kOctet / kColumns) {
      visit(row, first.column);
    }
  }
}

template <DType kType>
ATTNCHECK_DEVICE void write_octet(const Tile<kType>& tile, int row, int column,
                                  const Octet& octet) {
  if constexpr (kType == DType::f32) {
    write_floats(tile.at(row, column, kOctet), octet);
  } else {
    view_as<Words>(tile.at(row, column, kOctet)) = pack_octet<kType>(octet);
  }
}

// Fills a tile from read(row, column, count), which returns an Octet, padded with zeros to whole
// steps. A barrier must follow.
template <DType kType, class Read>
ATTNCHECK_DEVICE void fill(const Tile<kType>& tile, int rows, int columns, Read read) {
  each_octet(whole_steps(rows), whole_steps(columns), [&](int row, int column) {
    const int count = row < rows ? clip(columns - column, kOctet) : 0;
    write_octet<kType>(tile, row, column, count > 0 ? read(row, column, count) : Octet{});
  });
}

// As stage(), with all of a thread's loads in flight before it uses the first.
template <DType kType, class Change, class From>
ATTNCHECK_DEVICE void stage_whole_octets(const Tile<kType>& tile, const From& from, Change change) {
  const FirstOctet<kTile> first;
  const int column = first.column;
  if (column >= whole_steps(from.columns)) {
    return;
  }
  const int rows = column < from.columns ? from.rows : 0;
  StoredOctet stored[kPasses];
  ATTNCHECK_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = first.row + pass * kRowsPerPass;
    if (row < rows) {
      stored[pass] = fetch_octet(from.array, from.index(row, column));
    }
  }
  ATTNCHECK_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = first.row + pass * kRowsPerPass;
    Octet octet{};
    if (row < rows) {
      octet = decode(from.array.dtype, stored[pass]);
      update(octet, [&](int i, float x) { return change(row, column + i, x); });
    }
    if (row < whole_steps(from.rows)) {
      write_octet<kType>(tile, row, column, octet);
    }
  }
}

// As stage(), one octet at a time. It needs fewer registers, and takes any window.
template <DType kType, class Change, class From = Window>
ATTNCHECK_DEVICE void stage_in_turn(const Tile<kType>& tile, const From& from, Change change) {
  fill<kType>(tile, from.rows, from.columns, [&](int row, int column, int count) {
    Octet octet = load_octet(from.array, from.index(row, column), count);
    update(octet, [&](int i, float x) { return i < count ? change(row, column + i, x) : 0; });
    return octet;
  });
}

// Fills a tile with change(row, column, element). From is Window, or a type with its members.
template <DType kType, class Change, class From = Window>
ATTNCHECK_DEVICE void stage(const Tile<kType>& tile, const From& from, Change change) {
  if (from.is_whole_octets()) {
    stage_whole_octets<kType>(tile, from, change);
  } else {
    stage_in_turn<kType>(tile, from, change);
  }
}

// Starts to copy a window of whole octets, padded with zeros to whole steps. wait_for_copies() and
// a barrier must follow.
template <int kRows, int kPitch>
ATTNCHECK_DEVICE void fetch_window(const Shared<uint16_t, kRows, kPitch>& to, const Window& from) {
  // The window may refer to shared memory, which the compiler would read again after every copy.
  const Array array = from.array;
  const auto copy = [&](int row, int column) {
    const bool padding = row >= from.rows || column >= from.columns;
    const int64_t index = padding ? from.offset : from.index(row, column);
    copy_async(to.at(row, column, kOctet), address<uint16_t>(array, index, kOctet), padding);
  };
  each_octet<kPitch - kOctet>(whole_steps(from.rows), whole_steps(from.columns), copy);
}

// Fills a tile with the elements as they are. wait_for_copies() and a barrier must follow.
template <DType kType>
ATTNCHECK_DEVICE void stage_async(const Tile<kType>& tile, const Window& from) {
  if constexpr (kType != DType::f32) {
    if (from.array.dtype == kType && from.is_whole_octets()) {
      fetch_window(tile, from);
      return;
    }
  }
  stage<kType>(tile, from, [](int, int, float x) { return x; });
}

// Fills a tile with 0 in place of NaN and Inf, which would get past a weight of 0. Returns whether
// this thread met any.
template <DType kType, class From = Window>
ATTNCHECK_DEVICE bool stage_finite(const Tile<kType>& tile, const From& from) {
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

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
