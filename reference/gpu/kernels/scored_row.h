// One query's scores, which a warp works through. Lane n takes columns n, n + 32 and so on.
#pragma once

#include "reference/gpu/kernels/common.h"

namespace attncheck::reference::gpu::ATTNCHECK_ORACLE_TARGET {

// The CPU's sweep drops the same terms, which would be subnormal there.
ATTNCHECK_IN_KERNEL double exp_or_zero(double x) {
  return x > -700 ? std::exp(x) : 0;
}

struct TopScore {
  double score = -INFINITY;
  int64_t key = -1;  // the first that has it
  double keys = 0;

  ATTNCHECK_IN_KERNEL void merge(const TopScore& other) {
    if (other.score > score || (other.score == score && other.key < key)) {
      score = other.score;
      key = other.key;
    }
    keys += other.keys;
  }
};

// Of exp(score − top).
struct TermSums {
  double total = 0;
  double squares = 0;

  ATTNCHECK_IN_KERNEL void add(double term) { merge({term, term * term}); }
  ATTNCHECK_IN_KERNEL void merge(const TermSums& other) {
    total += other.total;
    squares += other.squares;
  }
};

class ScoredRow : public Row {
 public:
  // The whole warp calls it.
  ATTNCHECK_IN_KERNEL ScoredRow(const Scores& scores, double softcap, int64_t index)
      : Row(scores.pass, index), scores_(scores), softcap_(softcap), index_(index) {
    const Elements& slopes = scores.masking.slopes;
    slope_ = slopes.exists() ? line_of(slopes, 0, 0, b)[h] : 0;
    levels.sink = sink(scores.masking);
    levels.base = base_of_scores(softcap, slope_, query.span);
    find_top();
    sum_terms();
  }

  ATTNCHECK_IN_KERNEL int64_t columns() const { return swept.size(); }
  ATTNCHECK_IN_KERNEL int64_t place(int64_t column) const {
    return index_ * scores_.pass.pitch + column;
  }

  ATTNCHECK_IN_KERNEL bool is_visible(int64_t column) const {
    return (scores_.visible[place(column) / kKeysPerWord] >> column % kKeysPerWord & 1) != 0;
  }

  ATTNCHECK_IN_KERNEL double distance(int64_t key) const {
    return std::abs(static_cast<double>(query.position - key));
  }

  // With its score alone.
  ATTNCHECK_IN_KERNEL Pair pair_at(int64_t column) const {
    Pair pair{swept.begin + column, {scores_.raw.values.wide[place(column)]}};
    const Elements& biases = scores_.masking.bias;
    const double bias = biases.exists() ? line_of(biases, b, h, i)[pair.key] : 0;
    const double lowest = kLowestScore;
    set_score(softcap_, std::max(bias, lowest) - slope_ * distance(pair.key), pair);
    return pair;
  }

  ATTNCHECK_IN_KERNEL Pair pair_with_errors(const fast::ScoreErrors& errors, int64_t column) const {
    Pair pair = pair_at(column);
    const Moments& raw = scores_.raw;
    const ProductSums product{pair.raw.value, raw.sizes.get(place(column)),
                              raw.squares.get(place(column))};
    pair.raw = raw_score(errors, product, scores_.key_sizes[slot * scores_.pass.keys + pair.key]);
    set_score_error(errors, softcap_, levels, pair);
    return pair;
  }

  RowLevels levels;
  TopScore top;
  TermSums terms;  // with the sink's

 private:
  ATTNCHECK_IN_KERNEL void find_top() {
    for (int64_t column = lane_in_warp(); column < columns(); column += kWarp) {
      if (is_visible(column)) {
        const Pair pair = pair_at(column);
        top.merge({pair.score, pair.key, 1});
      }
    }
    top = merged_over_warp(top);
    top.merge({levels.sink, -1, 0});
    levels.top = top.score;
  }

  ATTNCHECK_IN_KERNEL void sum_terms() {
    for (int64_t column = lane_in_warp(); column < columns(); column += kWarp) {
      if (is_visible(column)) {
        terms.add(exp_or_zero(pair_at(column).score - levels.top));
      }
    }
    terms = merged_over_warp(terms);
    terms.add(levels.has_sink() ? std::exp(levels.sink - levels.top) : 0);
  }

  const Scores& scores_;
  double softcap_;
  int64_t index_;
  double slope_;
};

}  // namespace attncheck::reference::gpu::ATTNCHECK_ORACLE_TARGET
