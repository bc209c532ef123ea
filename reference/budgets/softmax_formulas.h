// The errors of softmax's scores and weights, which the budgets of its outputs and of its gradients
// build on. Both the CPU and a GPU run them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "reference/budgets/rounding.h"
#include "reference/fast/score_errors.h"

namespace attncheck::reference {

class ErrorModel;

// NaN, infinity, and values whose products could not be squared in f64. The sums see 0 in their
// place, and rows that read one are left to the formula.
ATTNCHECK_HOST_DEVICE bool is_wild(double value) {
  return !(std::abs(value) < 1e70);
}

// f64's most negative number, a usual mask, must not overflow in the sums of sizes.
inline constexpr double kLowestScore = -1e300;

// What softmax needs of an ErrorModel, as plain numbers.
struct SoftmaxUnits {
  // Not explicit, so that the formulas below take the model itself too.
  SoftmaxUnits(const ErrorModel& model);

  double u;
  double a;
  // ErrorModel::unit of each role.
  double summand;
  double score;
  double tanh;
  double intermediate;
  double exp;
  double values;
  // The relative error of each weight from its roundings after the exponential.
  double weight_rounding;
  PlainFormat operand_format;
  PlainFormat summand_format;
  PlainFormat intermediate_format;
  PlainFormat values_format;
};

// What `lse` gains in error when a row's keys are split into parts, which are then merged through
// it, as in ring attention. `rest` is the most weight that all but the top key can have.
ATTNCHECK_HOST_DEVICE Spread merging_spread(const SoftmaxUnits& units, double lse, double keys,
                                            double rest) {
  // Up to 16 parts however few the keys are, and one more for each tile of 16.
  const double merges = std::max(std::min(keys - 1, 16 + keys / 16), 0.0);
  // A merge rounds lse by no more than it raises it, which keeps peaked rows sharp. Summed over the
  // merges, that is at most four times the weight of the lesser parts.
  const double most = 4 * rest;
  const double each = units.a * std::abs(lse);
  return {std::min(merges * each, most),
          std::min(merges * rounding_variance(each / 2), square(most))};
}

// A merge may be written as `out − w·(out − part)`. It then rounds at the size of the earlier
// `out`, however little weight that keeps, and such a mean of some values can be as large as
// `largest`.
ATTNCHECK_HOST_DEVICE Spread interpolation_spread(const SoftmaxUnits& units, double keys,
                                                  double largest) {
  // The weight, the difference and their product are rounded. Each merge's error ends up times the
  // final weight of its part, and those sum to 1, so the number of merges does not count.
  const double size = keys > 1 ? largest : 0;
  return {kFew * units.a * size, rounding_variance(units.u * size)};
}

// How far from 1 the weights of a row can sum, whatever its scores are. An output is that far from
// the range of its values at most.
ATTNCHECK_HOST_DEVICE double weight_sum_error(const SoftmaxUnits& units, double keys, double lse) {
  // Where lse is too coarse to give weights that sum to about 1, a kernel must not make them so.
  const double most_from_lse = 0.125;
  const double from_lse = 2 * units.a * std::abs(lse) + merging_spread(units, lse, keys, 1).error;
  const double roundings = units.weight_rounding + units.summand + units.a * (2 * keys + kFew);
  // No term is rounded to more than twice its size, in an underflow or in a narrow sum.
  const double per_term = gradual_underflow(units.operand_format) + units.values;
  return std::expm1(roundings) + std::min(from_lse, most_from_lse) + std::min(keys * per_term, 1.0);
}

// What the errors of a row's scores are relative to.
struct RowLevels {
  double top;   // the largest score, or the sink
  double sink;  // −∞ for none
  double base;  // a size that every score's error is relative to

  ATTNCHECK_HOST_DEVICE bool has_sink() const { return sink != -INFINITY; }
};

// tanh may be formed from exp, and ALiBi from slope·j, each with an error of its full size. No
// position or distance is past `span`.
ATTNCHECK_HOST_DEVICE double base_of_scores(double softcap, double slope, double span) {
  return 1 + softcap + std::abs(slope) * span;
}

// The sink is a key with v = 0, whose score is read and not computed.
ATTNCHECK_HOST_DEVICE double sink_score_error(const SoftmaxUnits& units, const RowLevels& row) {
  return (kFew * units.a + 2 * units.score) * (row.base + std::abs(row.sink) + std::abs(row.top)) +
         units.exp;
}

// A sum of products, of their sizes and of their squares.
struct ProductSums {
  double value;
  double size;
  double square;
};

// One query against one key that it sees.
struct Pair {
  int64_t key;
  Rounded raw;  // scale·q·k, after score_mod
  Rounded mod_slope = {1};
  double capped = 0;
  double score = 0;  // NaN where score_mod has no bound
  double weight = 0;
  double score_error = 0;
  double score_variance = 0;
  double weight_error = 0;
  double dp_error = 0;
  double dp_variance = 0;
  // ds = slope·(dp − δ). It is the weight itself in a softmax.
  double slope = 0;
  double slope_error = 0;
  // Variances that are not relative to the weight and the slope.
  double weight_noise = 0;
  double slope_noise = 0;
};

// The model here and below is the one that ScoreErrors states. `key_size` is Σ|k|.
ATTNCHECK_HOST_DEVICE Rounded raw_score(const fast::ScoreErrors& e, const ProductSums& product,
                                        double key_size) {
  const double r = std::abs(product.value);
  const double error = e.per_size * product.size + e.per_key_size * key_size + 3 * e.stored * r;
  const double variance = e.per_square * product.square +
                          e.per_peak * std::max(product.square, r * r) +
                          2 * e.stored_variance * r * r;
  return {product.value, error, std::sqrt(variance)};
}

ATTNCHECK_HOST_DEVICE void set_score(double softcap, double offset, Pair& pair) {
  const double raw = pair.raw.value;
  pair.capped = softcap > 0 ? softcap * std::tanh(raw / softcap) : raw;
  pair.score = pair.capped + offset;
}

ATTNCHECK_HOST_DEVICE void set_score_error(const fast::ScoreErrors& e, double softcap,
                                           const RowLevels& row, Pair& pair) {
  const double r = std::abs(pair.raw.value);
  const double s = std::abs(pair.score);
  const double gap = std::abs(pair.score - row.top);
  const double raw_error = pair.raw.error;
  const double nearest = std::max(r - raw_error, 0.0);
  const double slope = softcap > 0 ? std::min(4 * std::exp(-2 * nearest / softcap), 1.0) : 1;
  const double raw_variance = square(pair.raw.sigma);
  pair.score_error = slope * raw_error + e.exp + e.plain * (r + s + std::abs(row.top) + row.base) +
                     e.stored * (s + std::abs(pair.score - pair.capped) + gap) +
                     e.tanh * std::abs(pair.capped);
  // A score too large to square has no weight, or leaves its row unjudged.
  pair.score_variance =
      is_wild(s)
          ? 0
          : square(slope) * raw_variance + e.exp_variance +
                e.plain_variance * (r * r + s * s + square(row.top) + square(row.base)) +
                e.stored_variance * (s * s + gap * gap) + e.tanh_variance * square(pair.capped);
}

}  // namespace attncheck::reference
