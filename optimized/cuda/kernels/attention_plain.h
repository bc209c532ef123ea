// Attention in f32 arithmetic, for any types and head sizes. A block takes 64 rows and 64 columns
// of the output, and walks the keys in tiles.
#pragma once

#include "optimized/cuda/kernels/codes.h"
#include "optimized/cuda/kernels/multiply.h"
#include "optimized/cuda/kernels/online_softmax.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// A Window on k or v, whose rows may lie in several pages.
struct KeyWindow {
  const Attention& attention;
  const AttentionBlock& block;
  const Strided& from;
  int64_t first_key;
  int64_t first_column;
  int rows;
  int columns;
  const Array& array = from.array;

  ATTNCHECK_DEVICE int64_t index(int row, int column) const {
    return block.row_of(attention, from, first_key + row) + first_column + column;
  }

  ATTNCHECK_DEVICE bool is_whole_octets() const {
    return columns % kOctet == 0 && from.outer % kOctet == 0 && from.inner % kOctet == 0 &&
           from.row % kOctet == 0 && is_whole_octet(array, first_column, kOctet);
  }
};

class PlainAttention {
  static constexpr DType kType = DType::f32;
  using Rows = Shared<QueryRow, kTile>;

 public:
  static constexpr int kResidentBlocks = 2;
  static constexpr int kSharedBytes = 2 * Tile<kType>::kBytes + Rows::kBytes;

  static int64_t blocks(const Attention& a) {
    return AttentionBlock::count(a, kTile) * ceil_div(a.value_depth, kTile);
  }

  ATTNCHECK_DEVICE static void run(const Attention& a, int64_t block) {
    const int64_t column = peel(block, ceil_div(a.value_depth, kTile)) * kTile;
    PlainAttention(a, block, column).attend();
  }

 private:
  ATTNCHECK_DEVICE PlainAttention(const Attention& a, int64_t block, int64_t column)
      : a_(a),
        block_(a, block, kTile),
        column_(column),
        columns_(clip(a.value_depth - column, kTile)) {}

  ATTNCHECK_DEVICE bool warp_has_rows() const { return warp_index() * kStep < block_.rows; }

  ATTNCHECK_DEVICE float feature(float x) const { return a_.linear_weights ? elu1(x) : x; }

  // As stage() into `right_`, for floats or codes.
  template <class Change>
  ATTNCHECK_DEVICE void stage_cache(const KeyWindow& window, const Descale& descale,
                                    Change change) const {
    if (!holds_codes(window.from)) {
      stage<kType>(right_, window, [&](int, int, float x) { return change(x); });
      return;
    }
    fill<kType>(right_, window.rows, window.columns, [&](int row, int column, int count) {
      const CodedRow codes(a_, block_, window.from, descale, window.first_key + row);
      Octet octet = codes.octet_at(window.first_column + column, count);
      update(octet, [&](int i, float x) { return i < count ? change(x) : 0; });
      return octet;
    });
  }

  ATTNCHECK_DEVICE float value_at(int64_t key, int64_t column) const {
    return holds_codes(a_.v) ? CodedRow(a_, block_, a_.v, a_.v_descale, key).at(column)
                             : load(a_.v.array, block_.row_of(a_, a_.v, key) + column);
  }

  ATTNCHECK_DEVICE void score(TileSums& scores, int64_t key, int keys) const {
    for (int64_t term = 0; term < a_.depth; term += kTile) {
      const int depth = clip(a_.depth - term, kTile);
      sync_block();
      fill<kType>(left_, block_.rows, depth, [&](int row, int column, int count) {
        Octet q = load_octet(a_.q.array, rows_.at(row)->q + term + column, count);
        update(q, [&](int i, float x) { return i < count ? feature(x) : 0; });
        return q;
      });
      stage_cache({a_, block_, a_.k, key, term, keys, depth}, a_.k_descale,
                  [&](float x) { return feature(x); });
      sync_block();
      multiply<kType, Sum::over_columns>(scores, left_, right_, {block_.rows, keys, depth});
    }
  }

  ATTNCHECK_DEVICE void weigh(TileSums& scores, int64_t key) {
    ATTNCHECK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const QueryRow& row = *rows_.at(tile_row(half));
      apply_options(a_, scores, half, row, key, a_.linear_weights ? 0 : -INFINITY);
      if (a_.linear_weights) {
        scores.each(half, [&](int, float weight) { running_[half].sum += weight; });
      } else {
        out_.scale(half, running_[half].absorb(scores, half, kLog2E));
      }
    }
  }

  ATTNCHECK_DEVICE void normalize() {
    ATTNCHECK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_across(kQuad, running_[half].sum);
      if (tile_row(half) < block_.rows) {
        const bool scribe = column_ == 0 && lane_index() % kQuad == 0;
        const float factor = a_.linear_weights
                                 ? 1 / (sum + a_.epsilon)
                                 : close_row(a_, *rows_.at(tile_row(half)), block_.split,
                                             running_[half].max, sum, scribe);
        out_.each(half, [&](int, float& value) { value = without_negative_zero(value * factor); });
      }
    }
  }

  ATTNCHECK_DEVICE void attend() {
    if (thread_index() < kTile) {
      *rows_.at(thread_index()) = block_.describe(a_, thread_index());
    }
    sync_block();
    bool non_finite = false;
    for (int64_t key = block_.keys.first; key < block_.keys.end; key += kTile) {
      const int keys = clip(block_.keys.end - key, kTile);
      TileSums scores;
      score(scores, key, keys);
      if (warp_has_rows()) {
        weigh(scores, key);
      }
      sync_block();
      put<kType>(left_, scores, block_.rows, keys);
      // NaN and Inf would get past a weight of 0.
      stage_cache({a_, block_, a_.v, key, column_, keys, columns_}, a_.v_descale, [&](float x) {
        non_finite = non_finite || !is_finite(x);
        return is_finite(x) ? x : 0;
      });
      sync_block();
      multiply<kType, Sum::over_rows>(out_, left_, right_, {block_.rows, columns_, keys});
    }
    if (warp_has_rows()) {
      normalize();
    }
    emit(out_, block_.rows, columns_, [&](int row, int column, int count, const Octet& octet) {
      store_octet(result_array(a_), rows_.at(row)->out + column_ + column, count, octet);
    });
    if (sync_block_any(non_finite)) {
      restore_non_finite(a_, block_, rows_, column_, columns_,
                         [&](int64_t key, int64_t column) { return value_at(key, column); });
    }
  }

  const Attention& a_;
  const AttentionBlock block_;
  const int64_t column_;
  const int columns_;
  const Tile<kType> left_{0};
  const Tile<kType> right_{Tile<kType>::kBytes};
  const Rows rows_{2 * Tile<kType>::kBytes};
  TileSums out_;
  RunningRow running_[2];
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
