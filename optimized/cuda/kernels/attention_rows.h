// Which queries a block of attention works on, and which keys each of them sees.
//
// The query heads that share a key head are interleaved into one list of rows, so that decoding
// reads each key once for the whole group.
#pragma once

#include "optimized/cuda/kernels/fragments.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

struct KeyRange {
  int64_t first;
  int64_t end;
};

// Worked out once per block and kept in shared memory, which spares the registers.
struct QueryRow {
  KeyRange keys;  // by length, windows and split; a mask or a bias may hide more
  int64_t position;
  int64_t head;
  int64_t index;               // in [B,Hq,Lq]
  int64_t q, out, mask, bias;  // where the row starts in each
};

ATTNCHECK_DEVICE RowFigures& figures_of(const AttentionGradients& g, int64_t row) {
  constexpr int kFloats = sizeof(RowFigures) / sizeof(float);
  return view_as<RowFigures>(address<float>(g.figures, row * kFloats, kFloats));
}

ATTNCHECK_DEVICE const Array& result_array(const Attention& a) {
  return a.splits > 1 ? a.split_out : a.out.array;
}

struct AttentionBlock {
  int64_t split;
  int64_t first_row;
  int64_t kv_head;
  int64_t batch;
  int rows;
  int64_t key_count;
  int64_t first_entry;  // of its sequence, among the ids of pages
  KeyRange keys;        // seen by some row
  KeyRange common;      // seen by every row

  static int64_t count(const Attention& a, int block_rows) {
    return a.batch * a.kv_heads * ceil_div(a.queries * a.group, block_rows) * a.splits;
  }

  ATTNCHECK_DEVICE AttentionBlock(const Attention& a, int64_t block, int block_rows) {
    const int64_t row_blocks = ceil_div(a.queries * a.group, block_rows);
    split = peel(block, a.splits);
    // Under a causal mask the last rows take longest, so they start first.
    first_row = (row_blocks - 1 - peel(block, row_blocks)) * block_rows;
    kv_head = peel(block, a.kv_heads);
    batch = block;
    rows = clip(a.queries * a.group - first_row, block_rows);
    find_keys(a);
    const KeyRange top = keys_of(a, first_row / a.group);
    const KeyRange bottom = keys_of(a, (first_row + rows - 1) / a.group);
    keys = {top.first, bottom.end};
    common = {bottom.first, top.end};
  }

  ATTNCHECK_DEVICE void find_keys(const Attention& a) {
    const Pages& pages = a.pages;
    if (!exists(pages.starts)) {
      first_entry = batch * pages.width;
      key_count = exists(a.key_counts) ? load_index(a.key_counts, batch) : a.keys;
      return;
    }
    first_entry = load_index(pages.starts, batch);
    const int64_t full_pages = load_index(pages.starts, batch + 1) - first_entry - 1;
    key_count =
        full_pages < 0 ? 0 : full_pages * pages.slots + load_index(pages.last_lengths, batch);
  }

  // Where a key's row starts in k or v. The key is below `key_count`, so no unused entry is read.
  ATTNCHECK_DEVICE int64_t row_of(const Attention& a, const Strided& x, int64_t key) const {
    if (a.pages.slots == 0) {
      return offset_of(x, batch, kv_head, key);
    }
    // A division in 64 bits is a subroutine, which takes many registers.
    const uint32_t entry = static_cast<uint32_t>(key) / a.pages.slots;
    const uint32_t slot = static_cast<uint32_t>(key) - entry * a.pages.slots;
    return offset_of(x, load_index(a.pages.ids, first_entry + entry), kv_head, slot);
  }

  ATTNCHECK_DEVICE int64_t position_of(const Attention& a, int64_t query) const {
    return a.bottom_right ? query + key_count - a.queries : query;
  }

  ATTNCHECK_DEVICE KeyRange keys_of(const Attention& a, int64_t query) const {
    const int64_t position = position_of(a, query);
    const int64_t first = split * a.keys_per_split;
    const int64_t end = lesser(key_count, first + a.keys_per_split);
    return {greater(first, position - a.window_left), lesser(end, position + a.window_right + 1)};
  }

  // Rows past the last one see no key.
  ATTNCHECK_DEVICE QueryRow describe(const Attention& a, int row) const {
    if (row >= rows) {
      return {};
    }
    int64_t query = first_row + row;
    const int64_t head = kv_head * a.group + peel(query, a.group);
    const int64_t index = (batch * a.kv_heads * a.group + head) * a.queries + query;
    return {keys_of(a, query),
            position_of(a, query),
            head,
            index,
            offset_of(a.q, batch, head, query),
            a.splits > 1 ? (index * a.splits + split) * a.value_depth
                         : offset_of(a.out, batch, head, query),
            batch % a.mask_period * a.mask.batch + head * a.mask.head + query * a.mask.query,
            batch * a.bias.batch + head * a.bias.head + query * a.bias.query};
  }
};

// The columns of a tile that lie in a row's range. They are counted from this lane's first column,
// which makes each test a comparison with a constant.
template <int kKeys>
class ColumnRange {
 public:
  ATTNCHECK_DEVICE ColumnRange(const QueryRow& row, int64_t first_key)
      : first_(clip(row.keys.first - first_key, kKeys) - origin_),
        end_(clip(row.keys.end - first_key, kKeys) - origin_) {}

  ATTNCHECK_DEVICE bool holds(int column) const {
    return column - origin_ >= first_ && column - origin_ < end_;
  }

 private:
  int origin_ = Sums<kKeys>::first_column();
  int first_;
  int end_;
};

// Calls visit(key, score) for the scores inside a row's range.
template <int kKeys, class Visit>
ATTNCHECK_DEVICE void each_in_range(Sums<kKeys>& scores, int half, const QueryRow& row,
                                    int64_t first_key, Visit visit) {
  const ColumnRange<kKeys> range(row, first_key);
  scores.each(half, [&](int column, float& score) {
    if (range.holds(column)) {
      visit(first_key + column, score);
    }
  });
}

// Hidden scores are replaced, never added to or multiplied, because they may be NaN.
template <int kKeys>
ATTNCHECK_DEVICE void hide_out_of_range(Sums<kKeys>& scores, int half, const QueryRow& row,
                                        int64_t first_key, float hidden) {
  const ColumnRange<kKeys> range(row, first_key);
  scores.each(half,
              [&](int column, float& score) { score = range.holds(column) ? score : hidden; });
}

// Turns one row's q·k into scores, with every option.
template <int kKeys>
ATTNCHECK_DEVICE void apply_options(const Attention& a, Sums<kKeys>& scores, int half,
                                    const QueryRow& row, int64_t first_key, float hidden) {
  scores.scale(half, a.scale);
  if (a.softcap > 0) {
    const float inverse = 1 / a.softcap;
    scores.each(half, [&](int, float& score) { score = a.softcap * tanhf(score * inverse); });
  }
  if (exists(a.slopes)) {
    const float slope = load(a.slopes, row.head);
    const auto place = static_cast<float>(row.position - first_key);
    scores.each(half, [&](int column, float& score) { score -= slope * fabsf(place - column); });
  }
  if (exists(a.bias.array)) {
    each_in_range(scores, half, row, first_key, [&](int64_t key, float& score) {
      const float bias = load(a.bias.array, row.bias + key * a.bias.key);
      score = bias == -INFINITY ? hidden : score + bias;
    });
  }
  if (exists(a.mask.array)) {
    each_in_range(scores, half, row, first_key, [&](int64_t key, float& score) {
      score = load_flag(a.mask.array, row.mask + key * a.mask.key) ? score : hidden;
    });
  }
  hide_out_of_range(scores, half, row, first_key, hidden);
}

ATTNCHECK_DEVICE bool sees(const Attention& a, const QueryRow& row, int64_t key) {
  return key >= row.keys.first && key < row.keys.end &&
         (!exists(a.mask.array) || load_flag(a.mask.array, row.mask + key * a.mask.key)) &&
         (!exists(a.bias.array) || load(a.bias.array, row.bias + key * a.bias.key) != -INFINITY);
}

// The products take 0 in place of a NaN or Inf in v, so rows that cannot see it keep every bit.
// This adds it to the stored results of the rows that can. Their weight is positive, so it does
// not matter how large.
template <class Rows, class ValueAt>
ATTNCHECK_DEVICE void restore_non_finite(const Attention& a, const AttentionBlock& block,
                                         const Rows& rows, int64_t first_column, int columns,
                                         ValueAt value_at) {
  const Array& result = result_array(a);
  for (int c = thread_index(); c < columns; c += kThreads) {
    const int64_t column = first_column + c;
    ATTNCHECK_KEEP_LOOP
    for (int64_t key = block.keys.first; key < block.keys.end; ++key) {
      const float v = value_at(key, column);
      ATTNCHECK_KEEP_LOOP
      for (int r = 0; r < block.rows && !is_finite(v); ++r) {
        const QueryRow& row = *rows.at(r);
        if (sees(a, row, key)) {
          store(result, row.out + column, load(result, row.out + column) + v);
        }
      }
    }
  }
}

// For a floating v.
template <class Rows>
ATTNCHECK_DEVICE void restore_non_finite(const Attention& a, const AttentionBlock& block,
                                         const Rows& rows, int64_t first_column, int columns) {
  restore_non_finite(a, block, rows, first_column, columns, [&](int64_t key, int64_t column) {
    return load(a.v.array, block.row_of(a, a.v, key) + column);
  });
}

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
