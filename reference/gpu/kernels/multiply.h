// The matrix products. A block works out one tile, each of its threads 8 by 8 sums in registers.
// The operands pass through shared memory in slabs, and the next slab loads while one is in use.
#pragma once

#include <type_traits>

#include "reference/gpu/kernels/common.h"

namespace attncheck::reference::gpu::ATTNCHECK_ORACLE_TARGET {

inline constexpr int kSide = 8;
inline constexpr int kThreadsAcross = kTile / kSide;
inline constexpr int kSlabDepth = 8;
inline constexpr int kLoadsPerThread = kTile * kSlabDepth / kBlockThreads;
static_assert(kThreadsAcross * kThreadsAcross == kBlockThreads);

// A sum in f32 starts afresh after so many keys. It is then good to 2^-13 at worst, an eighth of
// the oracle's share of a budget.
inline constexpr int kKeysPerNarrowSum = 2048;

// Up to kTile lines of a matrix, which run along the sum.
template <class T>
struct Operand {
  Span<T> data;
  int64_t first;
  int64_t line_stride;
  int64_t depth_stride;
  int lines;
};

template <class T>
struct Stretch {
  Operand<T> left;   // a line for each row of the tile
  Operand<T> right;  // and for each column
  int depth;
};

// What one instruction reads from shared memory.
inline constexpr int kVectorBytes = 16;

template <class T>
struct alignas(kVectorBytes) Slab {
  static constexpr int kVector = kVectorBytes / sizeof(T);
  // The spare vector spreads the stores of neighbouring depths over the banks.
  static constexpr int kPitch = kTile + kVector;

  T at[kSlabDepth * kPitch];
};

template <class T>
struct Slabs {
  Slab<T> left[2];
  Slab<T> right[2];
};

// One thread's share of moving an operand into slabs. Neighbours read neighbouring elements.
template <class T>
class Mover {
  static constexpr int kLinesAtOnce = kBlockThreads / kSlabDepth;
  static constexpr int kDepthsAtOnce = kBlockThreads / kTile;

 public:
  ATTNCHECK_IN_KERNEL explicit Mover(const Operand<T>& operand) : data_(operand.data) {
    const int thread = thread_in_block();
    const bool is_along_depth = operand.depth_stride == 1;
    const int line = is_along_depth ? thread / kSlabDepth : thread % kTile;
    const int depth = is_along_depth ? thread % kSlabDepth : thread / kTile;
    line_step_ = is_along_depth ? kLinesAtOnce : 0;
    depth_step_ = is_along_depth ? 0 : kDepthsAtOnce;
    lines_left_ = operand.lines - line;
    depth_ = depth;
    place_ = depth * Slab<T>::kPitch + line;
    next_ = operand.first + line * operand.line_stride + depth * operand.depth_stride;
    load_stride_ = line_step_ * operand.line_stride + depth_step_ * operand.depth_stride;
    slab_stride_ = kSlabDepth * operand.depth_stride;
  }

  // The next slab, with zeros past `depth`.
  ATTNCHECK_IN_KERNEL void load(int depth) {
    ATTNCHECK_UNROLLED
    for (int n = 0; n < kLoadsPerThread; ++n) {
      const bool is_inside = n * line_step_ < lines_left_ && depth_ + n * depth_step_ < depth;
      held_[n] = is_inside ? data_[next_ + n * load_stride_] : T{0};
    }
    next_ += slab_stride_;
  }

  ATTNCHECK_IN_KERNEL void store(Slab<T>& slab) const {
    ATTNCHECK_UNROLLED
    for (int n = 0; n < kLoadsPerThread; ++n) {
      slab.at[place_ + n * (depth_step_ * Slab<T>::kPitch + line_step_)] = held_[n];
    }
  }

 private:
  Span<T> data_;
  int64_t next_;
  int64_t load_stride_;
  int64_t slab_stride_;
  int line_step_;
  int depth_step_;
  int lines_left_;
  int depth_;
  int place_;
  T held_[kLoadsPerThread];
};

// One thread's sums. Its rows are adjacent. Its columns are vectors that lie apart, so that
// neighbouring threads read neighbouring vectors.
template <class T>
class ThreadSums {
  static constexpr int kVector = Slab<T>::kVector;

 public:
  ATTNCHECK_IN_KERNEL void add(const Stretch<T>& stretch) {
    Slabs<T>& slabs = block_memory<Slabs<T>>();
    Mover<T> left(stretch.left);
    Mover<T> right(stretch.right);
    left.load(stretch.depth);
    right.load(stretch.depth);
    int turn = 0;
    for (int rest = stretch.depth; rest > 0; rest -= kSlabDepth, turn = 1 - turn) {
      // The barrier of the turn before has seen everyone finish with these two.
      left.store(slabs.left[turn]);
      right.store(slabs.right[turn]);
      meet_block();
      left.load(rest - kSlabDepth);
      right.load(rest - kSlabDepth);
      if (first_row_ < stretch.left.lines) {
        add_slabs(slabs.left[turn], slabs.right[turn]);
      }
    }
    meet_block();
  }

  // Writes the sums to rows of `to`, or adds them, and starts afresh.
  ATTNCHECK_IN_KERNEL void hand_over(const Operand<T>& to, int columns, bool adds) {
    ATTNCHECK_UNROLLED
    for (int r = 0; r < kSide; ++r) {
      ATTNCHECK_UNROLLED
      for (int c = 0; c < kSide; ++c) {
        const int column = column_of(c);
        if (first_row_ + r < to.lines && column < columns) {
          T& place = to.data[to.first + (first_row_ + r) * to.line_stride + column];
          place = adds ? place + sums_[r][c] : sums_[r][c];
        }
        sums_[r][c] = 0;
      }
    }
  }

 private:
  ATTNCHECK_IN_KERNEL int column_of(int c) const {
    return (c / kVector * kThreadsAcross + across_) * kVector + c % kVector;
  }

  ATTNCHECK_IN_KERNEL void add_slabs(const Slab<T>& left, const Slab<T>& right) {
    ATTNCHECK_UNROLLED
    for (int start = 0; start < kSlabDepth * Slab<T>::kPitch; start += Slab<T>::kPitch) {
      T columns[kSide];
      ATTNCHECK_UNROLLED
      for (int c = 0; c < kSide; ++c) {
        columns[c] = right.at[start + column_of(c)];
      }
      ATTNCHECK_UNROLLED
      for (int r = 0; r < kSide; ++r) {
        const T row = left.at[start + first_row_ + r];
        ATTNCHECK_UNROLLED
        for (int c = 0; c < kSide; ++c) {
          sums_[r][c] = multiply_add(row, columns[c], sums_[r][c]);
        }
      }
    }
  }

  int first_row_ = thread_in_block() / kThreadsAcross * kSide;
  int across_ = thread_in_block() % kThreadsAcross;
  T sums_[kSide][kSide] = {};
};

// Where one block's tile lies, and the stretches of its sum.
template <class T>
class ProductTile {
 public:
  ATTNCHECK_IN_KERNEL ProductTile(const Multiply<T>& product, int64_t block)
      : product_(product), pass_(product.pass) {
    first_column_ = take_coordinate(block, product.tiles_across()) * kTile;
    term_ = static_cast<int>(take_coordinate(block, product.term_count));
    slot_ = take_coordinate(block, pass_.heads.size);
    // Under a causal mask, the last queries and the first keys take longest, so they start first.
    down_ = product.over == SumOver::queries ? block : product.tiles_down() - 1 - block;
  }

  // A tile of pairs that no query sees has none.
  ATTNCHECK_IN_KERNEL int columns() const {
    const bool of_pairs = product_.over == SumOver::channels;
    return up_to_tile((of_pairs ? swept(down_).size() : product_.channels) - first_column_);
  }

  ATTNCHECK_IN_KERNEL int64_t stretches() const {
    if (product_.over == SumOver::queries) {
      return parts_of(pass_.rows, kTile);
    }
    const bool is_cut = product_.over == SumOver::keys && std::is_same_v<T, float>;
    return is_cut ? std::max<int64_t>(parts_of(swept(down_).size(), kKeysPerNarrowSum), 1) : 1;
  }

  ATTNCHECK_IN_KERNEL Stretch<T> stretch(int64_t n) const {
    const auto& term = product_.terms[term_];
    const int64_t channels = product_.channels;
    const int64_t tile = product_.over == SumOver::queries ? n : down_;
    const KeyRange keys = swept(tile);
    const int64_t row = first_row_of(tile);
    const int64_t key_row = slot_ * pass_.keys + keys.begin;
    if (product_.over == SumOver::channels) {
      return {{term.left, row * channels, channels, 1, rows_of(tile)},
              {term.right, (key_row + first_column_) * channels, channels, 1, columns()},
              static_cast<int>(channels)};
    }
    if (product_.over == SumOver::keys) {
      const int64_t done = n * kKeysPerNarrowSum;
      return {{term.left, row * pass_.pitch + done, pass_.pitch, 1, rows_of(tile)},
              {term.right, (key_row + done) * channels + first_column_, 1, channels, columns()},
              n + 1 < stretches() ? kKeysPerNarrowSum : static_cast<int>(keys.size() - done)};
    }
    const int64_t key = down_ * kTile;
    const bool is_swept = key >= keys.begin && key < keys.end;
    return {{term.left, row * pass_.pitch + key - keys.begin, 1, pass_.pitch,
             is_swept ? up_to_tile(keys.end - key) : 0},
            {term.right, row * channels + first_column_, 1, channels, is_swept ? columns() : 0},
            is_swept ? rows_of(tile) : 0};
  }

  ATTNCHECK_IN_KERNEL Operand<T> sums() const {
    const bool by_key = product_.over == SumOver::queries;
    const int64_t width = product_.over == SumOver::channels ? pass_.pitch : product_.channels;
    const int64_t row = by_key ? slot_ * pass_.keys + down_ * kTile : first_row_of(down_);
    return {product_.terms[term_].sums, row * width + first_column_, width, 1,
            by_key ? up_to_tile(pass_.keys - down_ * kTile) : rows_of(down_)};
  }

 private:
  static ATTNCHECK_IN_KERNEL int up_to_tile(int64_t count) {
    return static_cast<int>(count < 0 ? 0 : count < kTile ? count : kTile);
  }

  // These three take one of the pass's tiles of queries.
  ATTNCHECK_IN_KERNEL KeyRange swept(int64_t tile) const {
    return pass_
        .swept[pass_.heads[slot_].b * pass_.tiles_per_head + pass_.first_row / kTile + tile];
  }
  ATTNCHECK_IN_KERNEL int64_t first_row_of(int64_t tile) const {
    return slot_ * pass_.rows + tile * kTile;
  }
  ATTNCHECK_IN_KERNEL int rows_of(int64_t tile) const {
    return up_to_tile(pass_.rows - tile * kTile);
  }

  const Multiply<T>& product_;
  const Pass& pass_;
  int64_t first_column_;
  int term_;
  int64_t slot_;
  int64_t down_;
};

template <class T>
ATTNCHECK_IN_KERNEL void run(const Multiply<T>& product, int64_t block) {
  const ProductTile<T> tile(product, block);
  if (tile.columns() == 0) {
    return;
  }
  ThreadSums<T> sums;
  bool adds = product.over == SumOver::queries;
  const int64_t stretches = tile.stretches();
  for (int64_t n = 0; n < stretches; ++n) {
    sums.add(tile.stretch(n));
    if (std::is_same_v<T, float> || n + 1 == stretches) {
      sums.hand_over(tile.sums(), tile.columns(), adds);
      adds = true;
    }
  }
}

}  // namespace attncheck::reference::gpu::ATTNCHECK_ORACLE_TARGET
