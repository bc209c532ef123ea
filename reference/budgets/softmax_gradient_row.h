// One query in softmax's backward pass: its weights, and how wrong a kernel's weights, lse and δ
// can be. softmax_gradients.cpp has the notation.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "reference/budgets/dropout_model.h"
#include "reference/budgets/softmax_model.h"
#include "reference/mods/slope.h"

namespace attncheck::reference {

// A row for each key or channel, and a column for each query of a panel.
using Grid = std::vector<double>;

// What all heads share.
struct GradientModel {
  GradientModel(const Problem& judged, const Precision& precision)
      : problem(judged), model(judged, precision), scores(score_errors(judged, model)) {}

  const Problem& problem;
  ErrorModel model;
  fast::ScoreErrors scores;
  std::optional<Differentiated> score_mod =
      problem.mods.score ? std::optional(Differentiated(*problem.mods.score)) : std::nullopt;
  Format output = model.output();
  double scale = problem.params.real("scale");
  double softcap = problem.params.real("softcap");
  double step = model.unit(Role::intermediate);
  // p and dt are operands, and an eager kernel stores a few steps on the way to each.
  double operand = model.unit(Role::operand) + 2 * step + dropout_rounding(problem, model);
  double narrowing = model.narrowing("v") + dropout_rounding(problem, model) +
                     (problem.has_gradients() ? model.narrowing(kGradOut) : 0);
  bool is_sigmoid = has_sigmoid_weights(problem.params);
  // dt may be scaled before it is rounded.
  double unscaled = scale == 0 ? 1 : std::max(1.0, 1 / std::abs(scale));
  // It may also be rounded before dropout's gain is applied.
  double underflow_gain = unscaled * dropout_gain(problem);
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

// The matrix products of a panel of queries with the keys that any of them can see.
struct PanelProducts {
  explicit PanelProducts(const QueryRows& rows)
      : width(fast::panel_width_for(rows.count)),
        first_key(rows.first_visible(0)),
        keys(std::max<int64_t>(rows.end_visible(rows.count - 1) - first_key, 0)) {}

  int64_t width;
  int64_t first_key;
  int64_t keys;
  fast::Moments grad_out = {};
  fast::Moments raw = {};  // scale·q·k
  fast::Moments dp = {};
  Grid out = {};  // filled in once the rows have their weights

  int64_t place(int64_t key, int64_t query) const { return (key - first_key) * width + query; }

  // The products of rows, of their sizes and of their squares.
  fast::Moments against(const fast::Moments& by_key, const fast::Moments& queries) const;
  // For each channel and query, the sum over the keys of `which` times `factors`.
  Grid over_keys(const fast::Moments& by_key, const Grid& which, const Grid& factors) const;
};

class GradientRow {
 public:
  // Works out the weights of the panel's query `i`. Sigmoid weights get their errors too, and have
  // neither lse nor δ.
  GradientRow(const GradientModel& shared, const KeyHead& head, const QueryRows& rows,
              const PanelProducts& panel, int64_t i);

  const std::vector<Pair>& pairs() const { return pairs_; }

  // These three also fill in the errors of the pairs, and have to come in this order.
  void set_dp_errors();
  Spread lse_spread();
  // It covers both ways to δ: the sum over the keys, and the sum over the channels of `out`.
  Spread delta_spread(double delta, const Spread& lse);

  // p·(exp(error) − 1), also where p underflows and the error is large.
  double weight_growth(double weight, double score, double error) const;
  // Of the score by scale·q·k: through the softcap and score_mod.
  double cap_slope(const Pair& pair) const;
  // 1 − tanh² cancels where tanh saturates.
  double cap_slope_error(const Pair& pair) const;
  double sink_weight() const { return std::exp(rows_.sink - top_ - log_total_); }
  double sink_error() const { return rows_.sink_error(g_.model, top_); }

 private:
  Rounded raw_score(int64_t key) const;
  void modify_pairs(const Differentiated& score_mod);
  void set_score_error(Pair& pair) const;
  double dp_variance_per_square() const;
  double flushed_in_forward(const Pair& pair) const;

  const GradientModel& g_;
  const KeyHead& head_;
  const QueryRows& rows_;
  const PanelProducts& panel_;
  int64_t i_;
  std::vector<Pair> pairs_;
  double top_ = rows_.sink;
  double log_total_ = 0;
};

}  // namespace attncheck::reference
