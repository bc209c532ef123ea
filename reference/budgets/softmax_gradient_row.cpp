#include "reference/budgets/softmax_gradient_row.h"

#include "reference/budgets/sigmoid.h"

namespace attncheck::reference {

fast::Moments PanelProducts::against(const fast::Moments& by_key,
                                     const fast::Moments& queries) const {
  const auto product = [&](const Grid& left, const Grid& right) {
    Grid panel(by_key.columns * width);
    for (int64_t i = 0; i < std::ssize(right); ++i) {
      panel[i % by_key.columns * width + i / by_key.columns] = right[i];
    }
    Grid result(keys * width);
    fast::multiply_panel(by_key.rows(left, first_key, keys), panel.data(), width, result.data(),
                         fast::Into::overwrite);
    return result;
  };
  return {width, product(by_key.values, queries.values), product(by_key.sizes, queries.sizes),
          product(by_key.squares, queries.squares)};
}

Grid PanelProducts::over_keys(const fast::Moments& by_key, const Grid& which,
                              const Grid& factors) const {
  Grid result(by_key.columns * width);
  fast::multiply_panel(by_key.rows(which, first_key, keys).transposed(), factors.data(), width,
                       result.data(), fast::Into::add);
  return result;
}

GradientRow::GradientRow(const GradientModel& shared, const KeyHead& head, const QueryRows& rows,
                         const PanelProducts& panel, int64_t i)
    : g_(shared), head_(head), rows_(rows), panel_(panel), i_(i) {
  pairs_.reserve(std::max<int64_t>(rows_.end_visible(i) - rows_.first_visible(i), 0));
  for (int64_t j = rows_.first_visible(i); j < rows_.end_visible(i); ++j) {
    if (rows_.sees(i, j)) {
      pairs_.push_back({j, raw_score(j)});
    }
  }
  if (g_.score_mod && !pairs_.empty()) {
    modify_pairs(*g_.score_mod);
  }
  for (Pair& pair : pairs_) {
    const double raw = pair.raw.value;
    pair.capped = g_.softcap > 0 ? g_.softcap * std::tanh(raw / g_.softcap) : raw;
    pair.score = pair.capped + rows_.offset(i, pair.key);
    top_ = std::max(top_, pair.score);
  }
  if (pairs_.empty()) {
    return;
  }
  if (g_.is_sigmoid) {
    // No maximum is subtracted.
    top_ = 0;
    for (Pair& pair : pairs_) {
      set_score_error(pair);
      set_sigmoid_weight(g_, pair);
    }
    return;
  }
  double total = std::exp(rows_.sink - top_);
  for (Pair& pair : pairs_) {
    total += pair.weight = std::exp(pair.score - top_);
  }
  for (Pair& pair : pairs_) {
    pair.slope = pair.weight /= total;
  }
  log_total_ = std::log(total);
}

// The model here and below is the one that ScoreErrors states.
Rounded GradientRow::raw_score(int64_t key) const {
  const fast::ScoreErrors& e = g_.scores;
  const int64_t at = panel_.place(key, i_);
  const double r = std::abs(panel_.raw.values[at]);
  const double squares = panel_.raw.squares[at];
  const double error =
      e.per_size * panel_.raw.sizes[at] + e.per_key_size * head_.key_sizes[key] + 3 * e.stored * r;
  const double variance = e.per_square * squares + e.per_peak * std::max(squares, r * r) +
                          2 * e.stored_variance * r * r;
  return {panel_.raw.values[at], error, std::sqrt(variance)};
}

void GradientRow::modify_pairs(const Differentiated& score_mod) {
  const int64_t first = pairs_.front().key;
  std::vector<Rounded> raw(pairs_.back().key - first + 1);
  for (const Pair& pair : pairs_) {
    raw[pair.key - first] = pair.raw;
  }
  const int result = score_mod.expression.result;
  RunningError steps(score_mod.expression, {result, score_mod.slope}, StepRounding(g_.model));
  steps.evaluate(rows_.position(i_, first), raw);
  for (Pair& pair : pairs_) {
    pair.raw = steps.at(result, pair.key - first);
    pair.mod_slope = steps.at(score_mod.slope, pair.key - first);
  }
  std::erase_if(pairs_, [](const Pair& pair) {
    return pair.raw.is_bounded() && pair.raw.value == -INFINITY;
  });
  for (Pair& pair : pairs_) {
    const bool has_slope = !is_wild(pair.mod_slope.value) && !is_wild(pair.mod_slope.error);
    const bool is_bounded = pair.raw.is_bounded() && (has_slope || !g_.problem.has_gradients());
    pair.raw.value = is_bounded ? std::max(pair.raw.value, kLowestScore) : NAN;
  }
}

void GradientRow::set_score_error(Pair& pair) const {
  const fast::ScoreErrors& e = g_.scores;
  const double r = std::abs(pair.raw.value);
  const double s = std::abs(pair.score);
  const double gap = std::abs(pair.score - top_);
  const double raw_error = pair.raw.error;
  const double nearest = std::max(r - raw_error, 0.0);
  const double slope = g_.softcap > 0 ? std::min(4 * std::exp(-2 * nearest / g_.softcap), 1.0) : 1;
  const double raw_variance = square(pair.raw.sigma);
  pair.score_error = slope * raw_error + e.exp + e.plain * (r + s + std::abs(top_) + rows_.base) +
                     e.stored * (s + std::abs(pair.score - pair.capped) + gap) +
                     e.tanh * std::abs(pair.capped);
  // A score too large to square has no weight, or leaves its row unjudged.
  pair.score_variance =
      is_wild(s)
          ? 0
          : square(slope) * raw_variance + e.exp_variance +
                e.plain_variance * (r * r + s * s + square(top_) + square(rows_.base)) +
                e.stored_variance * (s * s + gap * gap) + e.tanh_variance * square(pair.capped);
}

double GradientRow::weight_growth(double weight, double score, double error) const {
  return error < 1 ? weight * error * (1 + error) : std::exp(score - top_ - log_total_ + error);
}

// The weight, if the forward pass may have flushed it.
double GradientRow::flushed_in_forward(const Pair& pair) const {
  const Format& operand = g_.model.format(Role::operand);
  const bool is_faint = operand.flushes && std::exp(pair.score - top_) < operand.tiny;
  return is_faint ? pair.weight : 0;
}

Spread GradientRow::lse_spread() {
  const ErrorModel& model = g_.model;
  const auto keys = static_cast<double>(pairs_.size());
  const double sizes = 1 + std::abs(top_) + std::abs(top_ + log_total_);
  const double terms = model.unit(Role::summand) + 2 * g_.step;
  const Format& summand = model.format(Role::summand);
  double growth = 0;
  double sigma = 0;
  double underflow = 0;
  for (Pair& pair : pairs_) {
    set_score_error(pair);
    growth += weight_growth(pair.weight, pair.score, pair.score_error);
    sigma += pair.weight * std::sqrt(pair.score_variance);
    underflow += summand.flushes ? flushed_in_forward(pair) : summand.tiny;
  }
  growth += rows_.sink == -INFINITY ? 0 : weight_growth(sink_weight(), rows_.sink, sink_error());
  const double rest = -std::expm1(-log_total_) + growth;
  const Spread merges = merging_spread(model, top_ + log_total_, keys, rest);
  return {std::log1p(growth) + terms + kFew * model.a * sizes + keys * model.a + underflow +
              merges.error,
          square(sigma) + merges.variance + (summand.flushes ? square(underflow) : 0) +
              rounding_variance(terms) + rounding_variance(model.a * sizes) +
              summation_variance(keys, model.u)};
}

double GradientRow::dp_variance_per_square() const {
  const auto channels = static_cast<double>(panel_.grad_out.columns);
  return summation_variance(channels + 2, g_.model.u) + rounding_variance(g_.narrowing);
}

void GradientRow::set_dp_errors() {
  const auto channels = static_cast<double>(panel_.grad_out.columns);
  const double per_size = g_.model.a * (channels + 2) + g_.narrowing;
  const double per_square = dp_variance_per_square();
  for (Pair& pair : pairs_) {
    const int64_t at = panel_.place(pair.key, i_);
    const double dp = panel_.dp.values[at];
    pair.dp_error = per_size * panel_.dp.sizes[at] + g_.step * std::abs(dp);
    pair.dp_variance =
        per_square * std::max(panel_.dp.squares[at], dp * dp) + rounding_variance(g_.step * dp);
  }
}

Spread GradientRow::delta_spread(double delta, const Spread& lse) {
  const ErrorModel& model = g_.model;
  const auto keys = static_cast<double>(pairs_.size());
  const Format& operand = model.format(Role::operand);
  const double in_values = model.unit(Role::values);
  const double per_square = dp_variance_per_square();
  Spread spread;
  double flushed = 0;
  double largest_dp = 0;
  for (Pair& pair : pairs_) {
    const int64_t at = panel_.place(pair.key, i_);
    const double dp = panel_.dp.values[at];
    const double growth = weight_growth(pair.weight, pair.score, pair.score_error + lse.error);
    pair.weight_error = growth + g_.operand * (pair.weight + growth) +
                        underflow_error(operand, pair.weight, growth);
    largest_dp = std::max(largest_dp, panel_.dp.sizes[at]);
    pair.slope_error = pair.weight_error;
    spread.error +=
        pair.weight_error * (std::abs(dp) + pair.dp_error) +
        pair.weight * (pair.dp_error + (model.a + in_values) * (keys + kFew) * panel_.dp.sizes[at]);
    flushed += operand.flushes ? usual_underflow(operand, pair.weight) * std::abs(dp) : 0;
    const double relative = pair.score_variance + rounding_variance(g_.operand);
    spread.variance += square(pair.weight) *
                       (relative * dp * dp + pair.dp_variance +
                        summation_variance(keys, model.u + in_values) * panel_.dp.squares[at]);
  }
  for (int64_t c = 0; c < panel_.grad_out.columns; ++c) {
    const double gradient = panel_.grad_out.sizes[i_ * panel_.grad_out.columns + c];
    const double term = gradient * std::abs(panel_.out[c * panel_.width + i_]);
    const double underflow = gradient * one_underflow(g_.output);
    spread.error += (g_.output.unit + g_.step) * term + underflow;
    spread.variance += rounding_variance((g_.output.unit + g_.step) * term) + square(underflow) +
                       per_square * square(term);
  }
  spread.variance +=
      square(flushed) + square(delta) * (lse.variance + rounding_variance(g_.operand) +
                                         summation_variance(keys, in_values));
  const Spread merges = interpolation_spread(model, keys, largest_dp);
  return {spread.error + merges.error, spread.variance + merges.variance};
}

double GradientRow::cap_slope(const Pair& pair) const {
  return (g_.softcap > 0 ? 1 - square(pair.capped / g_.softcap) : 1) * pair.mod_slope.value;
}

double GradientRow::cap_slope_error(const Pair& pair) const {
  const double own = g_.model.unit(Role::tanh) + g_.step + kFew * g_.model.a;
  const double of_cap = g_.softcap > 0 ? 2 * own + pair.score_error / g_.softcap : 0;
  return of_cap * (std::abs(pair.mod_slope.value) + pair.mod_slope.error) + pair.mod_slope.error;
}

}  // namespace attncheck::reference
