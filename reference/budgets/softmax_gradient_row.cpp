#include "reference/budgets/softmax_gradient_row.h"

#include "reference/budgets/sigmoid.h"

namespace attncheck::reference {
namespace {

PairModel pair_model(const Problem& problem, const ErrorModel& model) {
  const double scale = problem.params.real("scale");
  const double step = model.unit(Role::intermediate);
  const double of_gain = dropout_rounding(problem, model);
  const double unscaled = scale == 0 ? 1 : std::max(1.0, 1 / std::abs(scale));
  return {.units = model,
          .scores = score_errors(problem, model),
          .output = plain_format(model.output()),
          .scale = scale,
          .softcap = problem.params.real("softcap"),
          .channels = static_cast<double>(problem.dim("Dv")),
          .step = step,
          // An eager kernel stores a few steps on the way to each.
          .operand = model.unit(Role::operand) + 2 * step + of_gain,
          .narrowing = model.narrowing("v") + of_gain +
                       (problem.has_gradients() ? model.narrowing(kGradOut) : 0),
          .unscaled = unscaled,
          .underflow_gain = unscaled * dropout_gain(problem)};
}

}  // namespace

GradientModel::GradientModel(const Problem& judged, const Precision& precision)
    : PairModel(pair_model(judged, ErrorModel(judged, precision))),
      problem(judged),
      model(judged, precision) {}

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
    : g_(shared), rows_(rows), panel_(panel), i_(i) {
  pairs_.reserve(std::max<int64_t>(rows_.end_visible(i) - rows_.first_visible(i), 0));
  for (int64_t j = rows_.first_visible(i); j < rows_.end_visible(i); ++j) {
    if (rows_.sees(i, j)) {
      const ProductSums product = PanelProducts::at(panel_.raw, panel_.place(j, i));
      pairs_.push_back({j, raw_score(g_.scores, product, head.key_sizes[j])});
    }
  }
  if (g_.score_mod && !pairs_.empty()) {
    modify_pairs(*g_.score_mod);
  }
  double& top = weighed_.levels.top;
  for (Pair& pair : pairs_) {
    set_score(g_.softcap, rows_.offset(i, pair.key), pair);
    top = std::max(top, pair.score);
  }
  weighed_.keys = static_cast<double>(pairs_.size());
  if (pairs_.empty()) {
    return;
  }
  if (g_.is_sigmoid) {
    // No maximum is subtracted.
    top = 0;
    for (Pair& pair : pairs_) {
      set_score_error(g_.scores, g_.softcap, weighed_.levels, pair);
      set_sigmoid_weight(g_, pair);
    }
    return;
  }
  double total = std::exp(rows_.sink - top);
  for (Pair& pair : pairs_) {
    total += pair.weight = std::exp(pair.score - top);
  }
  for (Pair& pair : pairs_) {
    pair.slope = pair.weight /= total;
  }
  weighed_.log_total = std::log(total);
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

ProductSums GradientRow::dp_of(const Pair& pair) const {
  return PanelProducts::at(panel_.dp, panel_.place(pair.key, i_));
}

DifferentiatedRow GradientRow::differentiate(double queries) {
  DifferentiatedRow row{.over_queries = summation_variance(queries, g_.units.u),
                        .over_keys = summation_variance(weighed_.keys, g_.units.u)};
  for (Pair& pair : pairs_) {
    set_dp_error(g_, dp_of(pair), pair);
  }
  if (g_.is_sigmoid) {
    return row;
  }
  LseError of_lse;
  for (Pair& pair : pairs_) {
    row.delta += pair.weight * dp_of(pair).value;
    set_score_error(g_.scores, g_.softcap, weighed_.levels, pair);
    of_lse.add(g_, weighed_, pair);
  }
  row.lse = of_lse.spread(g_, weighed_);
  DeltaError of_delta;
  for (Pair& pair : pairs_) {
    set_weight_error(g_, weighed_, row.lse, pair);
    of_delta.add_key(g_, weighed_, pair, dp_of(pair));
  }
  const int64_t channels = panel_.grad_out.columns;
  for (int64_t c = 0; c < channels; ++c) {
    of_delta.add_channel(g_, panel_.grad_out.values[i_ * channels + c],
                         panel_.out[c * panel_.width + i_]);
  }
  row.of_delta = of_delta.spread(g_, weighed_, row.delta, row.lse);
  return row;
}

}  // namespace attncheck::reference
