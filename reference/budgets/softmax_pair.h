// The errors of softmax's backward pass, pair by pair. Both the CPU and a GPU run these.
// softmax_gradients.cpp has the notation.
#pragma once

#include <algorithm>
#include <cmath>

#include "reference/allowance.h"
#include "reference/budgets/softmax_formulas.h"

namespace attncheck::reference {

// What all pairs share.
struct PairModel {
  SoftmaxUnits units;
  fast::ScoreErrors scores;
  PlainFormat output;
  double scale;
  double softcap;
  double channels;        // of v
  double step;            // the unit of an intermediate
  double operand;         // the relative error of p and dt as operands
  double narrowing;       // and of dp's operands
  double unscaled;        // dt may be scaled before it is rounded
  double underflow_gain;  // it may also be rounded before dropout's gain is applied

  ATTNCHECK_HOST_DEVICE double dp_variance_per_square() const {
    return summation_variance(channels + 2, units.u) + rounding_variance(narrowing);
  }
};

struct WeighedRow {
  RowLevels levels;
  double keys = 0;
  double log_total = 0;

  // p·(exp(error) − 1), also where p underflows and the error is large.
  ATTNCHECK_HOST_DEVICE double weight_growth(double weight, double score, double error) const {
    return error < 1 ? weight * error * (1 + error)
                     : std::exp(score - levels.top - log_total + error);
  }

  ATTNCHECK_HOST_DEVICE double sink_weight() const {
    return std::exp(levels.sink - levels.top - log_total);
  }
};

// How wrong a kernel's own lse can be.
class LseError {
 public:
  // The pair has its weight and its score's error.
  ATTNCHECK_HOST_DEVICE void add(const PairModel& g, const WeighedRow& row, const Pair& pair) {
    growth_ += row.weight_growth(pair.weight, pair.score, pair.score_error);
    sigma_ += pair.weight * std::sqrt(pair.score_variance);
    const PlainFormat& summand = g.units.summand_format;
    const PlainFormat& operand = g.units.operand_format;
    // The forward pass may have flushed the weight.
    const bool is_faint = operand.flushes && std::exp(pair.score - row.levels.top) < operand.tiny;
    underflow_ += !summand.flushes ? summand.tiny : is_faint ? pair.weight : 0;
  }

  ATTNCHECK_HOST_DEVICE void merge(const LseError& other) {
    growth_ += other.growth_;
    sigma_ += other.sigma_;
    underflow_ += other.underflow_;
  }

  ATTNCHECK_HOST_DEVICE Spread spread(const PairModel& g, const WeighedRow& row) const {
    const SoftmaxUnits& units = g.units;
    const RowLevels& levels = row.levels;
    const double sizes = 1 + std::abs(levels.top) + std::abs(levels.top + row.log_total);
    const double terms = units.summand + 2 * g.step;
    double growth = growth_;
    if (levels.has_sink()) {
      growth += row.weight_growth(row.sink_weight(), levels.sink, sink_score_error(units, levels));
    }
    const double rest = -std::expm1(-row.log_total) + growth;
    const Spread merges = merging_spread(units, levels.top + row.log_total, row.keys, rest);
    const double error = std::log1p(growth) + terms + kFew * units.a * sizes + row.keys * units.a +
                         underflow_ + merges.error;
    const double variance = square(sigma_) + merges.variance +
                            (units.summand_format.flushes ? square(underflow_) : 0) +
                            rounding_variance(terms) + rounding_variance(units.a * sizes) +
                            summation_variance(row.keys, units.u);
    // Past this, recomputed weights can have any size, and overflow.
    return {error <= 1 ? error : kUnjudged, variance};
  }

 private:
  double growth_ = 0;
  double sigma_ = 0;
  double underflow_ = 0;
};

ATTNCHECK_HOST_DEVICE void set_dp_error(const PairModel& g, const ProductSums& dp, Pair& pair) {
  const double per_size = g.units.a * (g.channels + 2) + g.narrowing;
  pair.dp_error = per_size * dp.size + g.step * std::abs(dp.value);
  pair.dp_variance = g.dp_variance_per_square() * std::max(dp.square, dp.value * dp.value) +
                     rounding_variance(g.step * dp.value);
}

// Of a weight that is recomputed from lse.
ATTNCHECK_HOST_DEVICE void set_weight_error(const PairModel& g, const WeighedRow& row,
                                            const Spread& lse, Pair& pair) {
  const double growth = row.weight_growth(pair.weight, pair.score, pair.score_error + lse.error);
  pair.weight_error = growth + g.operand * (pair.weight + growth) +
                      underflow_error(g.units.operand_format, pair.weight, growth);
  pair.slope_error = pair.weight_error;
}

// It covers both ways to δ: the sum over the keys, and the sum over the channels of `out`.
class DeltaError {
 public:
  // The pair has all of its errors.
  ATTNCHECK_HOST_DEVICE void add_key(const PairModel& g, const WeighedRow& row, const Pair& pair,
                                     const ProductSums& dp) {
    const SoftmaxUnits& units = g.units;
    const PlainFormat& operand = units.operand_format;
    const double size = std::abs(dp.value);
    largest_dp_ = std::max(largest_dp_, dp.size);
    sums_.error +=
        pair.weight_error * (size + pair.dp_error) +
        pair.weight * (pair.dp_error + (units.a + units.values) * (row.keys + kFew) * dp.size);
    flushed_ += operand.flushes ? usual_underflow(operand, pair.weight) * size : 0;
    const double relative = pair.score_variance + rounding_variance(g.operand);
    sums_.variance +=
        square(pair.weight) * (relative * dp.value * dp.value + pair.dp_variance +
                               summation_variance(row.keys, units.u + units.values) * dp.square);
  }

  ATTNCHECK_HOST_DEVICE void add_channel(const PairModel& g, double grad_out, double out) {
    const double term = std::abs(grad_out) * std::abs(out);
    const double underflow = std::abs(grad_out) * one_underflow(g.output);
    sums_.error += (g.output.unit + g.step) * term + underflow;
    sums_.variance += rounding_variance((g.output.unit + g.step) * term) + square(underflow) +
                      g.dp_variance_per_square() * square(term);
  }

  ATTNCHECK_HOST_DEVICE void merge(const DeltaError& other) {
    sums_.error += other.sums_.error;
    sums_.variance += other.sums_.variance;
    flushed_ += other.flushed_;
    largest_dp_ = std::max(largest_dp_, other.largest_dp_);
  }

  ATTNCHECK_HOST_DEVICE Spread spread(const PairModel& g, const WeighedRow& row, double delta,
                                      const Spread& lse) const {
    const double common =
        square(flushed_) + square(delta) * (lse.variance + rounding_variance(g.operand) +
                                            summation_variance(row.keys, g.units.values));
    const Spread merges = interpolation_spread(g.units, row.keys, largest_dp_);
    return {sums_.error + merges.error, sums_.variance + common + merges.variance};
  }

 private:
  Spread sums_;
  double flushed_ = 0;
  double largest_dp_ = 0;
};

// What the pairs of a row share in the last step. Sigmoid weights have neither lse nor δ.
struct DifferentiatedRow {
  double delta = 0;
  Spread lse;
  Spread of_delta;
  // The relative variances of the sums that a pair enters.
  double over_queries = 0;
  double over_keys = 0;
};

// The factors that one pair gives to the last products.
struct PairGradient {
  double p_variance;  // before dropout
  double ds;
  double ds_error;
  double dt;
  double dt_error;
  double dt_variance;
  // δ has one error for the whole row, so in grad.q it meets the keys with their signs.
  double by_delta;
  double error_beside_delta;
  double variance_beside_delta;
  // The sizes that those roles have to hold.
  double operand_size;
  double intermediate_size;
};

ATTNCHECK_HOST_DEVICE PairGradient differentiate_pair(const PairModel& g,
                                                      const DifferentiatedRow& row,
                                                      const Pair& pair, double dp) {
  const PlainFormat& operand = g.units.operand_format;
  const Spread& of_delta = row.of_delta;
  // Of the score by scale·q·k: through the softcap and score_mod.
  const double cap_slope =
      (g.softcap > 0 ? 1 - square(pair.capped / g.softcap) : 1) * pair.mod_slope.value;
  // 1 − tanh² cancels where tanh saturates.
  const double of_tanh = g.units.tanh + g.step + kFew * g.units.a;
  const double of_cap = g.softcap > 0 ? 2 * of_tanh + pair.score_error / g.softcap : 0;
  const double slope_error =
      of_cap * (std::abs(pair.mod_slope.value) + pair.mod_slope.error) + pair.mod_slope.error;
  // Only a score_mod can be steeper than 1.
  const double gain = std::max(std::abs(cap_slope), 1.0);

  const double p = pair.weight;
  const double gap = dp - row.delta;
  const double ds = pair.slope * gap;
  const double dt = cap_slope * ds;
  const double relative = pair.score_variance + row.lse.variance + rounding_variance(g.operand);
  const double rounding_error =
      pair.slope_error * (std::abs(gap) + pair.dp_error + of_delta.error) +
      pair.slope * pair.dp_error + g.operand * std::abs(ds);
  const double reach = rounding_error + p * of_delta.error + slope_error * std::abs(ds);
  const double rounded_size = std::abs(dt) / gain / g.underflow_gain;
  const double own_error =
      rounding_error +
      g.underflow_gain * underflow_error(operand, rounded_size, reach / g.underflow_gain);
  const double variance =
      dt * dt * (relative + rounding_variance(g.operand)) +
      square(cap_slope * pair.slope) * pair.dp_variance +
      square(cap_slope * gap) * pair.slope_noise + rounding_variance(slope_error * ds) +
      square(gain * g.underflow_gain * usual_underflow(operand, rounded_size)) +
      (g.units.intermediate_format.flushes ? square(gain * usual_underflow(operand, p) * gap) : 0);

  PairGradient result{};
  result.p_variance = p * p * (relative + row.over_queries) + square(usual_underflow(operand, p)) +
                      pair.weight_noise;
  result.ds = ds;
  result.ds_error = own_error + p * of_delta.error;
  result.dt = dt;
  result.by_delta = cap_slope * p;
  result.error_beside_delta = gain * own_error + slope_error * (std::abs(ds) + result.ds_error);
  result.variance_beside_delta = variance + dt * dt * row.over_keys;
  result.dt_error = result.error_beside_delta + std::abs(result.by_delta) * of_delta.error;
  result.dt_variance =
      variance + dt * dt * row.over_queries + square(result.by_delta) * of_delta.variance;
  result.operand_size = gain * std::abs(ds) * std::max(1.0, std::abs(g.scale));
  result.intermediate_size = std::max(std::abs(dp), std::abs(gap));
  return result;
}

// One row's term of the sink's gradient.
ATTNCHECK_HOST_DEVICE Rounded sink_gradient(const PairModel& g, const WeighedRow& weighed,
                                            const DifferentiatedRow& row) {
  const double p = weighed.sink_weight();
  const double error = sink_score_error(g.units, weighed.levels) + row.lse.error;
  const double growth = weighed.weight_growth(p, weighed.levels.sink, error) + g.operand * p +
                        g.units.operand_format.tiny;
  return {-p * row.delta, growth * std::abs(row.delta) + (p + growth) * row.of_delta.error};
}

// `sums` are over the keys, of what is beside δ, and `mean_key` is Σ by_delta·k.
ATTNCHECK_HOST_DEVICE ElementAnswer grad_q_answer(double scale, const ElementAnswer& sums,
                                                  double mean_key, const Spread& of_delta) {
  const double size = std::abs(scale);
  return {scale * sums.value, size * (sums.budget + of_delta.error * std::abs(mean_key)),
          size * size * (sums.sigma + of_delta.variance * square(mean_key)), size * sums.magnitude};
}

// The last sum of a gradient: its other operand may be rounded, and so may its terms.
struct LastSum {
  double relative;
  double variance;
  bool is_option;

  ATTNCHECK_HOST_DEVICE void add_to(ElementAnswer& answer) const {
    answer.budget += relative * (answer.magnitude + answer.budget);
    // The errors behind a bias, slope or sink are not independent, so only their bound is known.
    answer.sigma =
        is_option ? square(answer.budget) : answer.sigma + variance * square(answer.value);
  }
};

}  // namespace attncheck::reference
