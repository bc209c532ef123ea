// The answers and budgets of one row of softmax, from its sums over the keys. Both the CPU and a
// GPU run these, each on the sums of its own sweep.
#pragma once

#include <algorithm>
#include <cmath>

#include "reference/allowance.h"
#include "reference/budgets/softmax_formulas.h"

namespace attncheck::reference {

// What all rows share.
struct ForwardModel {
  SoftmaxUnits units;
  fast::ScoreErrors scores;
  double scale;
  double softcap;
  double gain;           // of dropout, or 1
  double gain_rounding;  // the relative error that it adds to a weight
  double of_values;      // the rounding of a dequantized v, which is no part of the denominator
  double lse_base;       // the factor from a natural logarithm
  double empty_lse;

  ATTNCHECK_HOST_DEVICE double weight_rounding() const {
    return units.weight_rounding + gain_rounding;
  }

  // A narrow sum of values that rounds to nearest drifts only with the part that they have in
  // common. After a peak, each of its roundings is at full size.
  ATTNCHECK_HOST_DEVICE double weight_variance(double keys) const {
    const double drift = units.values_format.truncates ? summation_drift(keys, units.values) : 0;
    return rounding_variance(weight_rounding()) + summation_variance(keys + 2, units.u) +
           keys * rounding_variance(units.values) + square(drift);
  }

  // Eager code stores q·k before it is scaled.
  ATTNCHECK_HOST_DEVICE double stored_size(double raw_score) const {
    return raw_score * std::max(1.0, 1 / std::abs(scale));
  }
};

// fast::SweepResult says what each is.
struct SweptRow {
  RowLevels levels;
  double keys;
  double total;
  double top_key;
  double top_error;
  double top_delta;
  double challenge;
  double errors;
  double flushed;
  double mean_delta;
  double mean_sigma;

  ATTNCHECK_HOST_DEVICE double lse() const { return levels.top + std::log(total); }
};

struct SweptElement {
  double out;
  double sizes;
  double spread;
  double variance;
  double top_value;     // of the top key, or 0 for the sink
  double largest_seen;  // among the sizes of the channel's visible values
  double mean_value;    // of the channel. It counts only if weights are flushed.
};

// The most weight that rounding can give to all but the top score. It stays small, however wrong
// the scores are, as long as the top one leads by more than their errors.
ATTNCHECK_HOST_DEVICE double weight_of_the_rest(const SoftmaxUnits& units, const SweptRow& row) {
  const RowLevels& levels = row.levels;
  double challenge = row.challenge;
  double top_delta = row.top_delta;
  if (row.top_key < 0) {
    top_delta = sink_score_error(units, levels);
  } else if (levels.has_sink()) {
    challenge = std::max(challenge, levels.sink + sink_score_error(units, levels) - levels.top);
  }
  const double rest = row.keys * std::exp(challenge + top_delta);
  // A fused multiply-add leaves the top score's own rounding in its exponent.
  const bool top_stays_in_range = units.a * std::abs(levels.top) < 1;
  return rest < 1 && top_stays_in_range ? rest : kAnyNumber;
}

ATTNCHECK_HOST_DEVICE Spread merging_of(const SoftmaxUnits& units, const SweptRow& row) {
  const double rest = 1 - 1 / row.total + row.errors + row.top_error;
  const double keys = row.keys + (row.levels.has_sink() ? 1 : 0);
  return merging_spread(units, row.lse(), keys, std::min(rest, weight_of_the_rest(units, row)));
}

ATTNCHECK_HOST_DEVICE double sink_weight_error(const SoftmaxUnits& units, const SweptRow& row) {
  if (!row.levels.has_sink()) {
    return 0;
  }
  const double delta = sink_score_error(units, row.levels);
  const double log_weight = row.levels.sink - row.levels.top - std::log(row.total);
  return std::min(1.0, std::exp(log_weight + delta) * std::min(delta, 1.0));
}

// However wrong the scores are, lse lies between the largest of them and ln n above it.
ATTNCHECK_HOST_DEVICE double farthest_lse(const SoftmaxUnits& units, const SweptRow& row) {
  // So large a score may overflow on its way to base 2.
  if (units.a * std::abs(row.levels.top) >= 1) {
    return kAnyNumber;
  }
  const double sink = row.levels.has_sink() ? sink_score_error(units, row.levels) : 0;
  return std::max(std::max(row.top_delta, row.challenge), sink) + std::log1p(row.keys);
}

ATTNCHECK_HOST_DEVICE ElementAnswer lse_answer(const ForwardModel& model, const SweptRow& row) {
  if (row.total == 0) {
    return {model.empty_lse};
  }
  const SoftmaxUnits& units = model.units;
  const double lse = row.lse();
  const double sizes = 1 + std::abs(row.levels.top) + std::abs(lse);
  const double terms = units.summand + 2 * units.intermediate;
  const double last_steps = (kFew * units.a + 2 * units.intermediate) * sizes;
  const double errors = row.errors + row.top_error + sink_weight_error(units, row);
  // Each e is capped at 1, so past that the sum says nothing.
  const double scores = errors < 1 ? std::max(errors, row.mean_delta) : farthest_lse(units, row);
  const Spread merges = merging_of(units, row);
  const double flushed = -std::log1p(-std::min(row.flushed, 1 - 1 / row.total));
  const double budget = scores + terms + last_steps + merges.error + flushed +
                        row.keys * (units.a + gradual_underflow(units.summand_format));
  const double variance = square(row.mean_sigma) + merges.variance + square(flushed) +
                          rounding_variance(terms) + rounding_variance(last_steps / kFew) +
                          summation_variance(row.keys, units.u);
  const double base = model.lse_base;
  return {base * lse, base * budget, square(base) * variance, 1};
}

// The terms that the elements of a row of `out` share.
struct OutTerms {
  SweptRow row;
  double largest_value;  // that a weight of 1 can give
  double largest_out;
  double relative;
  double unnormalized;
  double floor;
  double growth;
  double others;
  double rest;
  double top_weight;
  double common_variance;

  // Until a higher score or the sink is met, every key may have the weight 1.
  ATTNCHECK_HOST_DEVICE double largest_sum() const { return row.keys * largest_value; }
};

// Of a row that sees a key. `largest_value` is among all of its head's.
ATTNCHECK_HOST_DEVICE OutTerms out_terms(const ForwardModel& model, const SweptRow& row,
                                         double largest_value) {
  const SoftmaxUnits& units = model.units;
  const double keys = row.keys;
  // Weights that are made as exp(s − lse) all share the error of lse, and nothing divides it out.
  // It is rounded once, and again on its way to base 2 and back, as the score is.
  const Spread merges = merging_of(units, row);
  const double of_lse = units.a * std::abs(row.lse());
  const Spread shared = {2 * of_lse + merges.error, rounding_variance(of_lse) + merges.variance};
  const double in_values = units.values * keys;
  // An error common to all scores cancels, except against the sink.
  const double sink_share =
      row.levels.has_sink() ? std::exp(row.levels.sink - row.levels.top) / row.total : 0;

  OutTerms terms{};
  terms.row = row;
  terms.largest_value = largest_value * model.gain * (1 + model.gain_rounding);
  terms.largest_out = terms.largest_value * (1 + weight_sum_error(units, keys, row.lse()));
  // Past 1, `largest_out` is the tighter bound.
  terms.relative =
      std::expm1(model.weight_rounding() + units.a * (keys + kFew) + std::min(in_values, 1.0));
  terms.unnormalized = std::expm1(std::min(shared.error, 1.0));
  terms.floor = in_values > 0 ? model.gain * keys * units.values_format.tiny : 0;
  // The perturbed weights sum to at least exp(−Σ p·δ).
  terms.growth = std::exp(row.mean_delta);
  terms.others = row.errors + row.flushed + sink_weight_error(units, row);
  terms.rest = weight_of_the_rest(units, row);
  terms.top_weight = row.top_key < 0 ? 0 : 1 / row.total;
  // Roundings of equal weights, and of their sum, do not average out.
  terms.common_variance = model.weight_variance(keys) +
                          square(summation_drift(keys, units.values)) + shared.variance +
                          square(row.mean_sigma * sink_share);
  return terms;
}

ATTNCHECK_HOST_DEVICE ElementAnswer out_answer(const ForwardModel& model, const OutTerms& terms,
                                               const SweptElement& sums) {
  const SweptRow& row = terms.row;
  const double keys = row.keys;
  const double tiny = gradual_underflow(model.units.operand_format);
  const double size = std::abs(sums.out);
  const double to_top = std::abs(sums.top_value - sums.out);
  const double by_key =
      std::isfinite(terms.growth)
          ? terms.growth * (sums.spread + terms.others * size + row.top_error * to_top)
          : kAnyNumber;
  const double by_lead = to_top + (terms.rest + tiny * keys) * (terms.largest_value + size);
  const Spread merges = interpolation_spread(model.units, keys, model.gain * sums.largest_seen);
  // by_lead is ∞·0 where every value is 0.
  const double budget = (by_lead < by_key || std::isnan(by_key) ? by_lead : by_key) +
                        terms.relative * (sums.sizes + size) - model.of_values * size +
                        terms.unnormalized * sums.sizes + tiny * keys * size + merges.error;
  // Weights that are flushed all err to one side.
  const double lost = row.flushed * (size + std::abs(sums.mean_value));
  // The sweep weighs a key's error by its value. What counts is the value's distance from o,
  // which is far more for a model's first token: it has the top score, and a value near 0.
  const double unswept = square(to_top) - square((1 - terms.top_weight) * sums.top_value);
  const double variance = sums.variance + square(sums.out) * terms.common_variance + square(lost) +
                          square(terms.floor / 16) / keys + merges.variance +
                          square(terms.top_weight * row.mean_sigma) * std::max(unswept, 0.0);
  // This order passes over a budget that is NaN.
  return {sums.out, std::min(terms.largest_out + size, budget) + terms.floor, variance, sums.sizes};
}

}  // namespace attncheck::reference
