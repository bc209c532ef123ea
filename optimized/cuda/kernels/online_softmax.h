// The running maximum and sum of a row, and what becomes of them after the last key.
#pragma once

#include "optimized/cuda/kernels/attention_rows.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

inline constexpr float kLog2E = 1.4426950408889634F;

struct RunningRow {
  float max = -INFINITY;
  float sum = 0;  // of this lane's columns

  // Turns scores into weights. Returns the factor that brings earlier sums to the new maximum. A
  // NaN score slips past the maximum but ends up in the sum. The subtraction comes before the
  // change of base, which would overflow on a bias near the type's limit.
  template <int kKeys>
  ATTNCHECK_DEVICE float absorb(Sums<kKeys>& scores, int half, float to_base2) {
    float top = max;
    scores.each(half, [&](int, float score) { top = fmaxf(top, score); });
    top = max_across(kQuad, top);
    const float shift = top == -INFINITY ? 0 : top;
    const float decay = exp2_flushed((max - shift) * to_base2);
    float added = 0;
    scores.each(half, [&](int, float& score) {
      score = exp2_flushed((score - shift) * to_base2);
      added += score;
    });
    max = top;
    sum = sum * decay + added;
    return decay;
  }
};

// exp(score − top), also where both are infinite.
ATTNCHECK_DEVICE float weight_below(float top, float score) {
  return score == top ? 1 : expf(score - top);
}

// Adds the sink and stores lse if asked. Returns what the row's weighted sums are multiplied by.
ATTNCHECK_DEVICE float normalize_row(const Attention& a, int64_t index, int64_t head, float max,
                                     float sum, bool stores_lse) {
  const float sink = exists(a.sinks) ? load(a.sinks, head) : -INFINITY;
  const float top = fmaxf(max, sink);
  const float share = weight_below(top, max);
  const float total = sum * share + (sink == -INFINITY ? 0 : weight_below(top, sink));
  if (stores_lse && exists(a.lse)) {
    *address<float>(a.lse, index) = total == 0 ? a.lse_empty : (top + logf(total)) * a.lse_unit;
  }
  return sum == 0 ? 0 : share / total;
}

// As normalize_row, but a split leaves its sums as they are. One lane per row is the `scribe`.
ATTNCHECK_DEVICE float close_row(const Attention& a, const QueryRow& row, int64_t split, float max,
                                 float sum, bool scribe) {
  if (a.splits == 1) {
    return normalize_row(a, row.index, row.head, max, sum, scribe);
  }
  if (scribe) {
    float* stats = address<float>(a.split_stats, (row.index * a.splits + split) * 2, 2);
    stats[0] = max;
    stats[1] = sum;
  }
  return 1;
}

// One thread per output element, adding the splits in a fixed order.
struct SplitMerger {
  static int64_t threads(const Attention& a) {
    return a.batch * a.kv_heads * a.group * a.queries * a.value_depth;
  }

  ATTNCHECK_DEVICE static void run(const Attention& a, int64_t index) {
    const int64_t column = peel(index, a.value_depth);
    const int64_t row = index;
    const int64_t query = peel(index, a.queries);
    const int64_t head = peel(index, a.kv_heads * a.group);
    const int64_t first = row * a.splits;

    float max = -INFINITY;
    for (int64_t part = first; part < first + a.splits; ++part) {
      max = fmaxf(max, *address<float>(a.split_stats, 2 * part));
    }
    float sum = 0;
    float value = 0;
    for (int64_t part = first; part < first + a.splits; ++part) {
      const float* stats = address<float>(a.split_stats, 2 * part, 2);
      const float weight = weight_below(max, stats[0]);
      sum += weight * stats[1];
      value += weight * *address<float>(a.split_out, part * a.value_depth + column);
    }
    value *= normalize_row(a, row, head, max, sum, column == 0);
    store(a.out.array, offset_of(a.out, index, head, query) + column, without_negative_zero(value));
  }
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
