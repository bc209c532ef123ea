// The sums of fast::SweepResult, and from them the answers for `out` and `lse`. No weight is
// flushed here: such contracts are left to the CPU.
#pragma once

#include "reference/gpu/kernels/scored_row.h"

namespace attncheck::reference::gpu::ATTNCHECK_ORACLE_TARGET {

// Over a row's keys.
struct ErrorSums {
  double top_error = 0;
  double top_delta = 0;
  double challenge = -INFINITY;
  double errors = 0;
  double mean_delta = 0;
  double mean_sigma = 0;
  Largest raw_score;

  ATTNCHECK_IN_KERNEL void merge(const ErrorSums& other) {
    top_error += other.top_error;
    top_delta += other.top_delta;
    challenge = std::max(challenge, other.challenge);
    errors += other.errors;
    mean_delta += other.mean_delta;
    mean_sigma += other.mean_sigma;
    raw_score.merge(other.raw_score);
  }
};

// What a key's value, its size and its square are multiplied by.
struct KeyFactors {
  double weight = 0;
  double error = 0;
  double variance = 0;
};

class RowWeigher {
 public:
  ATTNCHECK_IN_KERNEL RowWeigher(const Weigh& weigh, const ScoredRow& row)
      : weigh_(weigh),
        row_(row),
        inverse_total_(row.terms.total > 0 ? 1 / row.terms.total : 0),
        concentration_(row.terms.squares * square(inverse_total_)),
        weight_variance_(weigh.model.weight_variance(row.top.keys)) {}

  ATTNCHECK_IN_KERNEL SweptRow run() {
    const Moments& raw = weigh_.scores.raw;
    for (int64_t column = lane_in_warp(); column < row_.columns(); column += kWarp) {
      const bool is_visible = row_.is_visible(column);
      const KeyFactors factors = is_visible ? weigh_key(column) : KeyFactors{};
      const int64_t at = row_.place(column);
      raw.values.wide[at] = factors.weight;
      weigh_.weights.set(at, is_visible ? as_bound(factors.weight) : 0);
      raw.sizes.set(at, is_visible ? as_bound(factors.error) : 0);
      raw.squares.set(at, is_visible ? as_bound(factors.variance) : 0);
    }
    sums_ = merged_over_warp(sums_);
    return {.levels = row_.levels,
            .keys = row_.top.keys,
            .total = row_.terms.total,
            .top_key = static_cast<double>(row_.top.key),
            .top_error = sums_.top_error,
            .top_delta = sums_.top_delta,
            .challenge = sums_.challenge,
            .errors = sums_.errors,
            .flushed = 0,
            .mean_delta = sums_.mean_delta,
            .mean_sigma = sums_.mean_sigma};
  }

  ATTNCHECK_IN_KERNEL double largest_raw_score() const { return sums_.raw_score.value; }

 private:
  // In f32, the product with the square of a moderate value must neither vanish nor overflow.
  // Raising a factor keeps it a bound, and a variance past the upper end leaves nothing to grade.
  ATTNCHECK_IN_KERNEL double as_bound(double factor) const {
    return weigh_.weights.wide.exists()
               ? factor
               : std::min(std::max(factor, 0x1p-104), 0x1p32) * kNarrowLift;
  }

  ATTNCHECK_IN_KERNEL KeyFactors weigh_key(int64_t column) {
    const Pair pair = row_.pair_with_errors(weigh_.model.scores, column);
    const double gap = row_.levels.top - pair.score;
    const double p = exp_or_zero(-gap) * inverse_total_;
    const double delta = pair.score_error;
    // expm1(δ) ≤ δ + δ² up to 1. Beyond it, p·exp(δ) is formed in log space, since p may be 0.
    const double growth = delta > 1 ? exp_or_zero(std::min(delta - gap, 700.0)) * inverse_total_
                                    : p * (delta * delta + delta);
    const double error = std::min(growth, 1.0);
    // This keeps p² and all that follows clear of subnormals and overflow.
    const double variance = p > 1e-100 ? pair.score_variance : 0;
    const bool is_top = pair.key == row_.top.key;
    if (is_top) {
      sums_.top_error = error;
      sums_.top_delta = delta;
    } else {
      sums_.challenge = std::max(sums_.challenge, delta - gap);
      sums_.errors += error;
      // δ has f32's roundings of the score, so this is 16 times the same in f64.
      if (gap < 0x1p-26 * delta) {
        raise_atomically(weigh_.findings[0].tied_top, 1);
      }
    }
    sums_.mean_delta += p > 0 ? p * delta : 0;
    sums_.mean_sigma += p * std::sqrt(variance);
    sums_.raw_score.note(std::abs(pair.raw.value));
    // Normalizing cancels a score's error as far as its key dominates.
    const double surviving = std::max(1 - 2 * p + concentration_, 0.0);
    const double tiny = weigh_.model.units.operand_format.tiny;
    return {p, (is_top ? 0 : error) + tiny,
            p * p * (surviving * variance + weight_variance_) + square(std::min(p, tiny / 4))};
  }

  const Weigh& weigh_;
  const ScoredRow& row_;
  double inverse_total_;
  double concentration_;  // Σ p²
  double weight_variance_;
  ErrorSums sums_;
};

ATTNCHECK_IN_KERNEL void run(const Weigh& weigh, int64_t block) {
  const int64_t index = warp_in_grid(block);
  if (index >= weigh.scores.pass.all_rows()) {
    return;
  }
  const ScoredRow row(weigh.scores, weigh.model.softcap, index);
  RowWeigher weigher(weigh, row);
  const SweptRow swept = weigher.run();
  if (lane_in_warp() != 0) {
    return;
  }
  Findings& findings = weigh.findings[0];
  if (weigh.lse.exists()) {
    ElementAnswer answer = completed(lse_answer(weigh.model, swept), weigh.lse, findings);
    if (weigh.empty_rows.frees(swept.keys, swept.levels)) {
      answer.budget = kUnjudged;
      answer.sigma = 0;
    }
    weigh.lse.at(0, row.b, row.h, row.i) = answer;
  }
  if (!weigh.terms.exists()) {
    return;
  }
  OutTerms terms{};
  terms.row = swept;
  if (swept.keys > 0) {
    terms = out_terms(weigh.model, swept, weigh.scores.pass.heads[row.slot].largest_value);
    note_size(findings.score, weigh.model.stored_size(weigher.largest_raw_score()));
    note_size(findings.score, std::abs(swept.levels.top));
    note_size(findings.values, terms.largest_sum());
  }
  weigh.terms[index] = terms;
}

// The largest size among the values that a row sees in one channel.
ATTNCHECK_IN_KERNEL double largest_seen(const FinishOut& finish, const Row& row, int64_t index,
                                        int64_t c) {
  const Pass& pass = finish.pass;
  const int64_t width = finish.out.axes.width();
  const int64_t first_peak = row.slot * parts_of(pass.keys, kKeysPerWord);
  double largest = 0;
  for (int64_t n = 0; n < parts_of(row.swept.size(), kKeysPerWord); ++n) {
    const uint32_t word = finish.visible[index * pass.words() + n];
    const int64_t first_key = row.swept.begin + n * kKeysPerWord;
    if (word == 0) {
      continue;
    }
    const double peak = finish.peaks[(first_peak + first_key / kKeysPerWord) * width + c];
    if (word == 0xffffffffU || peak <= largest) {
      largest = std::max(largest, peak);
      continue;
    }
    for (int bit = 0; bit < kKeysPerWord; ++bit) {
      if ((word >> bit & 1) != 0) {
        const int64_t key_row = row.slot * pass.keys + first_key + bit;
        largest = std::max(largest, std::abs(finish.values[key_row * width + c]));
      }
    }
  }
  return largest;
}

ATTNCHECK_IN_KERNEL void run(const FinishOut& finish, int64_t block) {
  const int64_t width = finish.out.axes.width();
  const int64_t at = thread_in_grid(block);
  const int64_t index = at / width;
  const int64_t c = at % width;
  if (index >= finish.pass.all_rows()) {
    return;
  }
  const Row row(finish.pass, index);
  const OutTerms& terms = finish.terms[index];
  Findings& findings = finish.findings[0];
  ElementAnswer answer;
  if (terms.row.keys > 0) {
    const Sums& sums = finish.sums;
    const double lowered = sums.sizes.wide.exists() ? 1 : 1 / kNarrowLift;
    const auto top_key = static_cast<int64_t>(terms.row.top_key);
    const int64_t top_row = row.slot * finish.pass.keys + top_key;
    const SweptElement element{.out = sums.values.get(at),
                               .sizes = lowered * sums.sizes.get(at),
                               .spread = lowered * sums.errors.get(at),
                               .variance = lowered * sums.variances.get(at),
                               .top_value = top_key < 0 ? 0 : finish.values[top_row * width + c],
                               .largest_seen = largest_seen(finish, row, index, c),
                               .mean_value = 0};
    answer = out_answer(finish.model, terms, element);
    note_size(findings.accumulator, element.sizes * terms.row.total);
  }
  answer = completed(answer, finish.out, findings);
  if (finish.empty_rows.frees(terms.row.keys, terms.row.levels)) {
    answer.budget = finish.empty_rows.budget;
  }
  finish.out.at(row.b, row.h, row.i, c) = answer;
}

}  // namespace attncheck::reference::gpu::ATTNCHECK_ORACLE_TARGET
