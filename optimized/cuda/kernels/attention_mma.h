// Softmax attention on tensor cores. A block keeps its queries in shared memory and walks the keys.
// A tile of v is fetched while the scores are computed, and the next tile of k while v is used.
//
// The lean form takes only windows, lengths and sinks, heads of exactly kDepth, and no pages. That
// leaves registers for 32 rows per warp, which halves the shared-memory traffic per product.
#pragma once

#include "optimized/cuda/kernels/online_softmax.h"
#include "optimized/cuda/kernels/panels.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

template <DType kType, int kDepth, bool kLean>
class MmaAttention {
  static constexpr int kSlabs = kLean ? 2 : 1;  // of 16 rows, per warp
  static constexpr int kRows = kThreads / kWarp * kSlabs * kStep;
  // Heads of 256 take fewer keys at a time, to fit the 99 KiB that every GPU from sm_80 offers.
  static constexpr int kKeys = kDepth > 128 ? kTile / 2 : kTile;
  static constexpr int kOctetsPerRow = kDepth / kOctet;
  static constexpr int kPassRows = kThreads / kOctetsPerRow;

  using QueryTile = Panel<kRows, kDepth>;
  using KeyTile = Panel<kKeys, kDepth>;
  using Rows = Shared<QueryRow, kRows>;
  using Block = Shared<AttentionBlock, 1>;
  using Scores = Sums<kKeys>[kSlabs];
  static constexpr int kTileBytes = QueryTile::kBytes + 2 * KeyTile::kBytes;

 public:
  static constexpr int kResidentBlocks = kDepth == 64 && !kLean ? 3 : 2;
  static constexpr int kSharedBytes = kTileBytes + Rows::kBytes + Block::kBytes;

  static int64_t blocks(const Attention& a) { return AttentionBlock::count(a, kRows); }

  ATTNCHECK_DEVICE static void run(const Attention& a, int64_t block) {
    // The sums need nearly every register, so even the block's geometry lives in shared memory.
    const AttentionBlock geometry(a, block, kRows);
    AttentionBlock* stored = Block(kTileBytes + Rows::kBytes).at(0);
    if (thread_index() == 0) {
      *stored = geometry;
    }
    if (thread_index() < kRows) {
      *Rows(kTileBytes).at(thread_index()) = geometry.describe(a, thread_index());
    }
    sync_block();
    MmaAttention(a, *stored).attend();
  }

 private:
  ATTNCHECK_DEVICE MmaAttention(const Attention& a, const AttentionBlock& block)
      : a_(a), block_(block) {}

  // Whether a step from `place` holds any of `count` things. The lean form skips nothing.
  ATTNCHECK_DEVICE static bool needed(int place, int64_t count) { return kLean || place < count; }

  ATTNCHECK_DEVICE static int slab_row(int slab) { return (warp_index() * kSlabs + slab) * kStep; }

  // Calls visit(row, column) for this thread's share of a tile, padding included.
  template <int kTileRows, class Visit>
  ATTNCHECK_DEVICE static void each_own_octet(int rows, int64_t columns, Visit visit) {
    const int column = thread_index() % kOctetsPerRow * kOctet;
    if (needed(column / kStep * kStep, columns)) {
      ATTNCHECK_KEEP_LOOP
      for (int pass = 0; pass < kTileRows; pass += kPassRows) {
        if (needed(pass / kStep * kStep, rows)) {
          visit(pass + thread_index() / kOctetsPerRow, column);
        }
      }
    }
  }

  ATTNCHECK_DEVICE void fetch_queries() const {
    each_own_octet<kRows>(block_.rows, a_.depth, [&](int row, int column) {
      const bool padding = row >= block_.rows || !needed(column, a_.depth);
      const int64_t index = padding ? 0 : rows_.at(row)->q + column;
      copy_async(q_.at(row, column, kOctet), address<uint16_t>(a_.q.array, index, kOctet), padding);
    });
  }

  ATTNCHECK_DEVICE void fetch_from_pages(const KeyTile& tile, const Strided& from, int64_t columns,
                                         int64_t key, int keys) const {
    each_own_octet<kKeys>(keys, columns, [&](int row, int column) {
      const bool padding = row >= keys || !needed(column, columns);
      const int64_t index = padding ? 0 : block_.row_of(a_, from, key + row) + column;
      copy_async(tile.at(row, column, kOctet), address<uint16_t>(from.array, index, kOctet),
                 padding);
    });
  }

  ATTNCHECK_DEVICE void fetch(const KeyTile& tile, const Strided& from, int64_t columns,
                              int64_t key) const {
    const int keys = clip(block_.keys.end - key, kKeys);
    if (!kLean && a_.pages.slots > 0) {
      fetch_from_pages(tile, from, columns, key, keys);
      return;
    }
    const int thread = fresh_thread_index();
    const int own_row = thread / kOctetsPerRow;
    int64_t index = offset_of(from, block_.batch, block_.kv_head, key + own_row);
    if (kLean && keys == kKeys) {
      const int column = thread % kOctetsPerRow * kOctet;
      ATTNCHECK_UNROLL
      for (int pass = 0; pass < kKeys; pass += kPassRows) {
        copy_async(tile.at(own_row + pass, column, kOctet),
                   address<uint16_t>(from.array, index + column + pass * from.row, kOctet), false);
      }
      return;
    }
    each_own_octet<kKeys>(keys, columns, [&](int row, int column) {
      const bool padding = row >= keys || !needed(column, columns);
      copy_async(tile.at(row, column, kOctet),
                 address<uint16_t>(from.array, padding ? 0 : index + column, kOctet), padding);
      index += kPassRows * from.row;
    });
  }

  // Clears NaN and Inf from the values that this thread fetched. See restore_non_finite().
  ATTNCHECK_DEVICE bool clear_non_finite(int keys) const {
    bool found = false;
    each_own_octet<kKeys>(keys, a_.value_depth, [&](int row, int column) {
      found |= clear_non_finite_octet<kType>(v_.at(row, column, kOctet));
    });
    return found;
  }

  template <class Count>
  ATTNCHECK_DEVICE void score(Scores& scores, Count keys) const {
    ATTNCHECK_UNROLL
    for (int depth = 0; depth < kDepth; depth += kStep) {
      if (needed(depth, a_.depth)) {
        Operand q[kSlabs];
        ATTNCHECK_UNROLL
        for (int slab = 0; slab < kSlabs; ++slab) {
          q[slab] = left_operand(q_, slab_row(slab), depth);
        }
        ATTNCHECK_UNROLL
        for (int key = 0; key < kKeys; key += kStep) {
          if (needed(key, keys)) {
            multiply_slabs(scores, key, q, right_operand<Sum::over_columns>(k_, key, depth));
          }
        }
      }
    }
    finish_products();
  }

  ATTNCHECK_DEVICE void weigh(Scores& scores, int64_t key, bool ragged) {
    if (!kLean || ragged) {
      ATTNCHECK_UNROLL
      for (int i = 0; i < 2 * kSlabs; ++i) {
        const QueryRow& row = *rows_.at(slab_row(i / 2) + Sums<kKeys>::row(i % 2));
        if constexpr (kLean) {
          hide_out_of_range(scores[i / 2], i % 2, row, key, -INFINITY);
        } else {
          apply_options(a_, scores[i / 2], i % 2, row, key, -INFINITY);
        }
      }
    }
    float decays[2 * kSlabs];
    bool any_new_maximum = false;
    ATTNCHECK_UNROLL
    for (int i = 0; i < 2 * kSlabs; ++i) {
      decays[i] = running_[i].absorb(scores[i / 2], i % 2, score_unit() * kLog2E);
      any_new_maximum |= decays[i] != 1;
    }
    if (any_new_maximum) {
      ATTNCHECK_UNROLL
      for (int i = 0; i < 2 * kSlabs; ++i) {
        out_[i / 2].scale(i % 2, decays[i]);
      }
    }
  }

  // The lean form leaves its scores unscaled, and folds the scale into the exponential.
  ATTNCHECK_DEVICE float score_unit() const { return kLean ? a_.scale : 1; }

  template <class Count>
  ATTNCHECK_DEVICE void add_values(const Scores& weights, int keys, Count columns) {
    ATTNCHECK_UNROLL
    for (int key = 0; key < kKeys; key += kStep) {
      if (needed(key, keys)) {
        Operand p[kSlabs];
        ATTNCHECK_UNROLL
        for (int slab = 0; slab < kSlabs; ++slab) {
          p[slab] = rounded_operand<kType>(weights[slab], key);
        }
        ATTNCHECK_UNROLL
        for (int column = 0; column < kDepth; column += kStep) {
          if (needed(column, columns)) {
            multiply_slabs(out_, column, p, right_operand<Sum::over_rows>(v_, column, key));
          }
        }
      }
    }
    finish_products();
  }

  template <int kColumns>
  ATTNCHECK_DEVICE static void multiply_slabs(Sums<kColumns> (&sums)[kSlabs], int column,
                                              const Operand (&left)[kSlabs], const Operand& right) {
    ATTNCHECK_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      multiply_add<kType>(sums[slab], column, left[slab], right);
    }
  }

  // The result is f32 or kType.
  ATTNCHECK_DEVICE void store_row(Sums<kDepth>& sums, int half, float factor, int64_t start) const {
    const Array result = result_array(a_);
    const auto each_pair = [&](auto store_pair) {
      sums.each_pair(half, [&](int column, float left, float right) {
        if (needed(column, a_.value_depth)) {
          store_pair(start + column, without_negative_zero(left * factor),
                     without_negative_zero(right * factor));
        }
      });
    };
    if (result.dtype == DType::f32) {
      each_pair([&](int64_t index, float left, float right) {
        view_as<Vector<float, 2>>(address<float>(result, index, 2)) = {{left, right}};
      });
    } else {
      each_pair([&](int64_t index, float left, float right) {
        view_as<uint32_t>(address<uint16_t>(result, index, 2)) = pack<kType>(left, right);
      });
    }
  }

  ATTNCHECK_DEVICE void store_results() {
    ATTNCHECK_UNROLL
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const float sum = sum_across(kQuad, running_[i].sum);
      const int r = slab_row(i / 2) + Sums<kDepth>::row(i % 2);
      if (r < block_.rows) {
        const QueryRow row = *rows_.at(r);
        const float factor = close_row(a_, row, block_.split, running_[i].max * score_unit(), sum,
                                       lane_index() % kQuad == 0);
        store_row(out_[i / 2], i % 2, factor, row.out);
      }
    }
  }

  ATTNCHECK_DEVICE void attend() {
    if (block_.keys.first < block_.keys.end) {
      fetch_queries();
      fetch(k_, a_.k, a_.depth, block_.keys.first);
    }
    const bool has_rows = needed(slab_row(0), block_.rows);
    const bool masked = !kLean && (exists(a_.mask.array) || exists(a_.bias.array));
    bool non_finite = false;
    for (int64_t key = block_.keys.first; key < block_.keys.end; key += kKeys) {
      const int keys = clip(block_.keys.end - key, kKeys);
      const bool ragged = masked || key < block_.common.first || key + kKeys > block_.common.end;
      wait_for_copies();
      sync_block();  // k has come, and every warp is done with v
      fetch(v_, a_.v, a_.value_depth, key);
      Scores scores;
      if (has_rows) {
        with_size<kKeys>(kLean ? kKeys : keys, [&](auto count) { score(scores, count); });
      }
      wait_for_copies();
      if (ragged) {
        non_finite |= clear_non_finite(keys);
      }
      sync_block();  // v has come, and every warp is done with k
      if (key + kKeys < block_.keys.end) {
        fetch(k_, a_.k, a_.depth, key + kKeys);
      }
      if (has_rows) {
        weigh(scores, key, ragged);
        with_size<kDepth>(kLean ? kDepth : static_cast<int>(a_.value_depth),
                          [&](auto columns) { add_values(scores, keys, columns); });
      }
    }
    if (has_rows) {
      store_results();
    }
    if (sync_block_any(non_finite)) {
      restore_non_finite(a_, block_, rows_, 0, static_cast<int>(a_.value_depth));
    }
  }

  const Attention& a_;
  const AttentionBlock& block_;
  const QueryTile q_{0};
  const KeyTile k_{QueryTile::kBytes};
  const KeyTile v_{QueryTile::kBytes + KeyTile::kBytes};
  const Rows rows_{kTileBytes};
  Sums<kDepth> out_[kSlabs];
  RunningRow running_[2 * kSlabs];
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
