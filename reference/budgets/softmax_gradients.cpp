// Softmax's gradients and their budgets. With p the weights and dp = grad_out·v:
//   δ = Σ p·dp    ds = p·(dp − δ)    dt = ds·(1 − tanh²)
//   grad.q = scale·Σ dt·k    grad.k = scale·Σ dt·q    grad.v = Σ p·grad_out
// A kernel may recompute p from `lse`, and take δ as grad_out·out from the rounded `out`.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/parallel.h"
#include "reference/budgets/gradient_form.h"
#include "reference/budgets/softmax_model.h"

namespace attncheck::reference {
namespace {

// A row for each key or channel, and a column for each query of a panel.
using Grid = std::vector<double>;

// Factors of a product, and how wrong a kernel's own can be.
struct Factors {
  explicit Factors(size_t count) : values(count), sizes(count), errors(count), variances(count) {}

  Grid values;
  Grid sizes;
  Grid errors;
  Grid variances;
};

// One gradient's elements from some place on.
struct GradientSums {
  double* values = nullptr;
  double* magnitudes = nullptr;
  double* budgets = nullptr;
  double* variances = nullptr;

  GradientSums(ClosedForm& form, const char* input, int64_t first) {
    const std::string name = gradient_of(input);
    if (form.values.contains(name)) {
      Allowance& allowance = form.allowances.outputs.at(name);
      values = reinterpret_cast<double*>(form.values.at(name).data()) + first;
      magnitudes = allowance.magnitude.data() + first;
      budgets = allowance.budget.data() + first;
      variances = allowance.sigma.data() + first;
    }
  }

  void add(int64_t at, double value, double error) const {
    if (values != nullptr) {
      values[at] += value;
      magnitudes[at] += std::abs(value);
      budgets[at] += error;
    }
  }
};

// What all heads share.
struct GradientModel {
  GradientModel(const Problem& judged, const Precision& precision)
      : problem(judged), model(judged, precision), scores(score_errors(judged, model)) {}

  const Problem& problem;
  ErrorModel model;
  fast::ScoreErrors scores;
  Format output = model.output();
  double scale = problem.params.real("scale");
  double softcap = problem.params.real("softcap");
  double step = model.unit(Role::intermediate);
  // p and dt are operands, and an eager kernel stores a few steps on the way to each.
  double operand = model.unit(Role::operand) + 2 * step;
  double narrowing = model.narrowing("v") + model.narrowing(kGradOut);
  // dt may be scaled before it is rounded.
  double unscaled = scale == 0 ? 1 : std::max(1.0, 1 / std::abs(scale));
};

// One query against one key that it sees.
struct Pair {
  int64_t key;
  double raw;
  double capped;
  double score;
  double weight = 0;
  double score_error = 0;
  double score_variance = 0;
  double weight_error = 0;
  double dp_error = 0;
  double dp_variance = 0;
};

// Up to kPanelWidth queries of one head.
class GradientPanel {
 public:
  GradientPanel(const GradientModel& shared, const KeyHead& head, ClosedForm& form, int64_t b,
                int64_t h, int64_t first)
      : g_(shared),
        head_(head),
        form_(form),
        rows_(shared.problem, head.keys, b, h, first),
        width_(fast::panel_width_for(rows_.count)),
        first_key_(rows_.first_visible(0)),
        keys_(std::max<int64_t>(rows_.end_visible(rows_.count - 1) - first_key_, 0)),
        q_(moments_of(rows_.of(shared.problem.input("q")), wild_q_, shared.scale)),
        grad_out_(moments_of(rows_.of(shared.problem.input(kGradOut)), wild_q_)),
        b_(b),
        h_(h),
        first_(first) {}

  // False if a query reads something wild.
  bool run(RangeWatch& range) {
    raw_ = against(head_.k, q_);
    dp_ = against(head_.v, grad_out_);
    for (int64_t i = 0; i < rows_.count; ++i) {
      weigh(i);
    }
    out_ = over_keys(head_.v, head_.v.values, p_.values);
    for (int64_t i = 0; i < rows_.count; ++i) {
      differentiate_row(i, range);
    }
    const int64_t key_heads = g_.problem.dim("Hkv");
    const int64_t key_head = b_ * key_heads + h_ / (g_.problem.dim("Hq") / key_heads);
    const int64_t key_row = key_head * g_.problem.dim("Lk") + first_key_;
    add_over_queries(dt_, q_, {form_, "k", key_row * q_.columns});
    add_over_queries(p_, grad_out_, {form_, "v", key_row * grad_out_.columns});
    write_grad_q();
    return !read_wild_;
  }

 private:
  // The products of rows, of their sizes and of their squares.
  fast::Moments against(const fast::Moments& keys, const fast::Moments& queries) const {
    const auto product = [&](const Grid& left, const Grid& right) {
      Grid panel(keys.columns * width_);
      for (int64_t i = 0; i < std::ssize(right); ++i) {
        panel[i % keys.columns * width_ + i / keys.columns] = right[i];
      }
      Grid result(keys_ * width_);
      fast::multiply_panel(keys.rows(left, first_key_, keys_), panel.data(), width_, result.data(),
                           fast::Into::overwrite);
      return result;
    };
    return {width_, product(keys.values, queries.values), product(keys.sizes, queries.sizes),
            product(keys.squares, queries.squares)};
  }

  Grid over_keys(const fast::Moments& keys, const Grid& which, const Grid& factors) const {
    Grid result(keys.columns * width_);
    fast::multiply_panel(keys.rows(which, first_key_, keys_).transposed(), factors.data(), width_,
                         result.data(), fast::Into::add);
    return result;
  }

  int64_t place(const Pair& pair, int64_t i) const { return (pair.key - first_key_) * width_ + i; }

  void weigh(int64_t i) {
    std::vector<Pair>& pairs = pairs_[i];
    double top = rows_.sink;
    for (int64_t j = rows_.first_visible(i); j < rows_.end_visible(i); ++j) {
      if (rows_.sees(i, j)) {
        const double raw = raw_.values[(j - first_key_) * width_ + i];
        const double capped = g_.softcap > 0 ? g_.softcap * std::tanh(raw / g_.softcap) : raw;
        pairs.push_back({j, raw, capped, capped + rows_.offset(i, j)});
        top = std::max(top, pairs.back().score);
        read_wild_ = read_wild_ || std::isnan(pairs.back().score);
      }
    }
    if (pairs.empty()) {
      return;
    }
    const auto seen = [&](const WildValue& wild) { return rows_.sees(i, wild.key); };
    read_wild_ = read_wild_ || rows_.has_wild_options || std::ranges::any_of(head_.wild_k, seen) ||
                 std::ranges::any_of(head_.wild_v, seen) ||
                 std::ranges::count(wild_q_, i, &WildValue::key) > 0;
    double total = std::exp(rows_.sink - top);
    for (Pair& pair : pairs) {
      total += pair.weight = std::exp(pair.score - top);
    }
    for (Pair& pair : pairs) {
      p_.values[place(pair, i)] = p_.sizes[place(pair, i)] = pair.weight /= total;
    }
    tops_[i] = top;
    log_totals_[i] = std::log(total);
  }

  // The model is the one that ScoreErrors states.
  void set_score_error(Pair& pair, int64_t i) const {
    const fast::ScoreErrors& e = g_.scores;
    const double r = std::abs(pair.raw);
    const double s = std::abs(pair.score);
    const double gap = std::abs(pair.score - tops_[i]);
    const double squares = raw_.squares[place(pair, i)];
    const double raw_error = e.per_size * raw_.sizes[place(pair, i)] +
                             e.per_key_size * head_.key_sizes[pair.key] + 3 * e.stored * r;
    const double nearest = std::max(r - raw_error, 0.0);
    const double slope =
        g_.softcap > 0 ? std::min(4 * std::exp(-2 * nearest / g_.softcap), 1.0) : 1;
    const double raw_variance = e.per_square * squares + e.per_peak * std::max(squares, r * r) +
                                2 * e.stored_variance * r * r;
    pair.score_error =
        slope * raw_error + e.exp + e.plain * (r + s + std::abs(tops_[i]) + rows_.base) +
        e.stored * (s + std::abs(pair.score - pair.capped) + gap) + e.tanh * std::abs(pair.capped);
    // A score too large to square has no weight, or leaves its row unjudged.
    pair.score_variance =
        is_wild(s)
            ? 0
            : square(slope) * raw_variance + e.exp_variance +
                  e.plain_variance * (r * r + s * s + square(tops_[i]) + square(rows_.base)) +
                  e.stored_variance * (s * s + gap * gap) + e.tanh_variance * square(pair.capped);
  }

  // p·(exp(error) − 1), also where p underflows and the error is large.
  double weight_growth(double weight, double score, int64_t i, double error) const {
    return error < 1 ? weight * error * (1 + error)
                     : std::exp(score - tops_[i] - log_totals_[i] + error);
  }

  // The weight, if the forward pass may have flushed it.
  double flushed_in_forward(const Pair& pair, int64_t i) const {
    const Format& operand = g_.model.format(Role::operand);
    const bool is_faint = operand.flushes && std::exp(pair.score - tops_[i]) < operand.tiny;
    return is_faint ? pair.weight : 0;
  }

  Spread lse_spread(int64_t i) {
    const ErrorModel& model = g_.model;
    const auto keys = static_cast<double>(pairs_[i].size());
    const double sizes = 1 + std::abs(tops_[i]) + std::abs(tops_[i] + log_totals_[i]);
    const double terms = model.unit(Role::summand) + 2 * g_.step;
    const Format& summand = model.format(Role::summand);
    double growth = 0;
    double sigma = 0;
    double underflow = 0;
    for (Pair& pair : pairs_[i]) {
      set_score_error(pair, i);
      growth += weight_growth(pair.weight, pair.score, i, pair.score_error);
      sigma += pair.weight * std::sqrt(pair.score_variance);
      underflow += summand.flushes ? flushed_in_forward(pair, i) : summand.tiny;
    }
    growth +=
        rows_.sink == -INFINITY ? 0 : weight_growth(sink_weight(i), rows_.sink, i, sink_error(i));
    const double rest = -std::expm1(-log_totals_[i]) + growth;
    const Spread merges = merging_spread(model, tops_[i] + log_totals_[i], keys, rest);
    return {std::log1p(growth) + terms + kFew * model.a * sizes + keys * model.a + underflow +
                merges.error,
            square(sigma) + merges.variance + (summand.flushes ? square(underflow) : 0) +
                rounding_variance(terms) + rounding_variance(model.a * sizes) +
                summation_variance(keys, model.u)};
  }

  double sink_weight(int64_t i) const { return std::exp(rows_.sink - tops_[i] - log_totals_[i]); }
  double sink_error(int64_t i) const { return rows_.sink_error(g_.model, tops_[i]); }

  // It covers both ways to δ: the sum over the keys, and the sum over the channels of `out`.
  Spread delta_spread(int64_t i, double delta, const Spread& lse) {
    const ErrorModel& model = g_.model;
    const auto channels = static_cast<double>(grad_out_.columns);
    const auto keys = static_cast<double>(pairs_[i].size());
    const Format& operand = model.format(Role::operand);
    const double in_values = model.unit(Role::values);
    const double per_size = model.a * (channels + 2) + g_.narrowing;
    const double per_square =
        summation_variance(channels + 2, model.u) + rounding_variance(g_.narrowing);
    Spread spread;
    double flushed = 0;
    double largest_dp = 0;
    for (Pair& pair : pairs_[i]) {
      const int64_t at = place(pair, i);
      const double dp = dp_.values[at];
      const double growth = weight_growth(pair.weight, pair.score, i, pair.score_error + lse.error);
      pair.weight_error = growth + g_.operand * (pair.weight + growth) +
                          underflow_error(operand, pair.weight, growth);
      largest_dp = std::max(largest_dp, dp_.sizes[at]);
      pair.dp_error = per_size * dp_.sizes[at] + g_.step * std::abs(dp);
      pair.dp_variance =
          per_square * std::max(dp_.squares[at], dp * dp) + rounding_variance(g_.step * dp);
      spread.error +=
          pair.weight_error * (std::abs(dp) + pair.dp_error) +
          pair.weight * (pair.dp_error + (model.a + in_values) * (keys + kFew) * dp_.sizes[at]);
      flushed += operand.flushes ? usual_underflow(operand, pair.weight) * std::abs(dp) : 0;
      const double relative = pair.score_variance + rounding_variance(g_.operand);
      spread.variance +=
          square(pair.weight) * (relative * dp * dp + pair.dp_variance +
                                 summation_variance(keys, model.u + in_values) * dp_.squares[at]);
    }
    for (int64_t c = 0; c < grad_out_.columns; ++c) {
      const double gradient = grad_out_.sizes[i * grad_out_.columns + c];
      const double term = gradient * std::abs(out_[c * width_ + i]);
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

  // 1 − tanh², which cancels where tanh saturates.
  double cap_slope_error(const Pair& pair) const {
    const double own = g_.model.unit(Role::tanh) + g_.step + kFew * g_.model.a;
    return g_.softcap > 0 ? 2 * own + pair.score_error / g_.softcap : 0;
  }

  void differentiate_row(int64_t i, RangeWatch& range) {
    if (pairs_[i].empty()) {
      return;
    }
    double delta = 0;
    for (const Pair& pair : pairs_[i]) {
      delta += pair.weight * dp_.values[place(pair, i)];
    }
    Spread lse = lse_spread(i);
    // Past this, recomputed weights can have any size, and overflow.
    lse.error = lse.error <= 1 ? lse.error : kUnjudged;
    const Spread& of_delta = deltas_[i] = delta_spread(i, delta, lse);
    const Format& operand = g_.model.format(Role::operand);
    const int64_t group = g_.problem.dim("Hq") / g_.problem.dim("Hkv");
    const auto queries = static_cast<double>(g_.problem.dim("Lq") * group);
    const double over_queries = summation_variance(queries, g_.model.u);
    const double over_keys = summation_variance(static_cast<double>(pairs_[i].size()), g_.model.u);
    const GradientSums bias(form_, "bias", 0);
    const GradientSums slopes(form_, "alibi_slopes", h_);
    for (const Pair& pair : pairs_[i]) {
      const int64_t at = place(pair, i);
      const double p = pair.weight;
      const double gap = dp_.values[at] - delta;
      const double ds = p * gap;
      const double cap_slope = g_.softcap > 0 ? 1 - square(pair.capped / g_.softcap) : 1;
      const double relative = pair.score_variance + lse.variance + rounding_variance(g_.operand);
      p_.errors[at] = pair.weight_error;
      p_.variances[at] = p * p * (relative + over_queries) + square(usual_underflow(operand, p));

      const double dt = cap_slope * ds;
      const double slope_error = cap_slope_error(pair);
      const double rounding_error =
          pair.weight_error * (std::abs(gap) + pair.dp_error + of_delta.error) + p * pair.dp_error +
          g_.operand * std::abs(ds);
      const double reach = rounding_error + p * of_delta.error + slope_error * std::abs(ds);
      const double own_error =
          rounding_error +
          g_.unscaled * underflow_error(operand, std::abs(dt) / g_.unscaled, reach / g_.unscaled);
      const double ds_error = own_error + p * of_delta.error;
      const double variance =
          dt * dt * (relative + rounding_variance(g_.operand)) +
          square(cap_slope * p) * pair.dp_variance + rounding_variance(slope_error * ds) +
          square(g_.unscaled * usual_underflow(operand, std::abs(dt) / g_.unscaled)) +
          (g_.model.format(Role::intermediate).flushes ? square(usual_underflow(operand, p) * gap)
                                                       : 0);
      dt_.values[at] = dt;
      dt_.sizes[at] = std::abs(dt);
      by_delta_[at] = cap_slope * p;
      errors_beside_delta_[at] = own_error + slope_error * (std::abs(ds) + ds_error);
      variances_beside_delta_[at] = variance + dt * dt * over_keys;
      dt_.errors[at] = errors_beside_delta_[at] + by_delta_[at] * of_delta.error;
      dt_.variances[at] =
          variance + dt * dt * over_queries + square(by_delta_[at]) * of_delta.variance;
      bias.add(rows_.place_in_bias(i, pair.key), ds, ds_error);
      slopes.add(0, -ds * rows_.distance(i, pair.key), ds_error * rows_.distance(i, pair.key));
      range.note(Role::operand, std::abs(ds) * std::max(1.0, std::abs(g_.scale)));
      range.note(Role::intermediate, std::max(std::abs(dp_.values[at]), std::abs(gap)));
    }
    if (rows_.sink != -INFINITY) {
      const double p = sink_weight(i);
      const double growth = weight_growth(p, rows_.sink, i, sink_error(i) + lse.error) +
                            g_.operand * p + operand.tiny;
      GradientSums(form_, "sinks", h_)
          .add(0, -p * delta, growth * std::abs(delta) + (p + growth) * of_delta.error);
    }
  }

  void add_over_queries(const Factors& factors, const fast::Moments& rows,
                        const GradientSums& sums) const {
    Grid product(keys_ * rows.columns);
    const auto add = [&](const Grid& left, Grid right, double* to) {
      right.resize(width_ * rows.columns);
      fast::multiply(keys_, width_, rows.columns, left.data(), right.data(), product.data());
      std::transform(product.begin(), product.end(), to, to, std::plus());
    };
    add(factors.values, rows.values, sums.values);
    add(factors.sizes, rows.sizes, sums.magnitudes);
    add(factors.errors, rows.sizes, sums.budgets);
    add(factors.variances, rows.squares, sums.variances);
  }

  // δ has one error for the whole row, so it meets the keys with their signs.
  void write_grad_q() const {
    const fast::Moments& k = head_.k;
    const Grid values = over_keys(k, k.values, dt_.values);
    const Grid sizes = over_keys(k, k.sizes, dt_.sizes);
    const Grid errors = over_keys(k, k.sizes, errors_beside_delta_);
    const Grid variances = over_keys(k, k.squares, variances_beside_delta_);
    const Grid mean_key = over_keys(k, k.values, by_delta_);
    const int64_t first_row = (b_ * g_.problem.dim("Hq") + h_) * g_.problem.dim("Lq") + first_;
    const GradientSums sums(form_, "q", first_row * k.columns);
    const double size = std::abs(g_.scale);
    for (int64_t to = 0; to < rows_.count * k.columns; ++to) {
      const Spread& delta = deltas_[to / k.columns];
      const int64_t at = to % k.columns * width_ + to / k.columns;
      sums.values[to] = g_.scale * values[at];
      sums.magnitudes[to] = size * sizes[at];
      sums.budgets[to] = size * (errors[at] + delta.error * std::abs(mean_key[at]));
      sums.variances[to] = size * size * (variances[at] + delta.variance * square(mean_key[at]));
    }
  }

  const GradientModel& g_;
  const KeyHead& head_;
  ClosedForm& form_;
  QueryRows rows_;
  int64_t width_;
  int64_t first_key_;
  int64_t keys_;
  std::vector<WildValue> wild_q_;  // in `q` or `grad_out`
  fast::Moments q_;                // scaled
  fast::Moments grad_out_;
  int64_t b_;
  int64_t h_;
  int64_t first_;
  bool read_wild_ = false;
  fast::Moments raw_;
  fast::Moments dp_;
  Grid out_;
  std::array<std::vector<Pair>, fast::kPanelWidth> pairs_;
  fast::PerQuery tops_ = {};
  fast::PerQuery log_totals_ = {};
  std::array<Spread, fast::kPanelWidth> deltas_;
  Factors p_{static_cast<size_t>(keys_ * width_)};
  Factors dt_{p_.values.size()};
  Grid by_delta_ = Grid(p_.values.size());
  Grid errors_beside_delta_ = Grid(p_.values.size());
  Grid variances_beside_delta_ = Grid(p_.values.size());
};

// The last sum of each gradient: its other operand may be rounded, and so may its terms.
void add_last_sum(const GradientModel& shared, const std::string& name, ClosedForm& form) {
  const Problem& problem = shared.problem;
  const ErrorModel& model = shared.model;
  const std::string input(differentiated_by(name));
  const auto rows = static_cast<double>(problem.dim("B") * problem.dim("Hq") * problem.dim("Lq"));
  const auto keys = static_cast<double>(problem.dim("Lk"));
  const bool per_key = input == "k" || input == "v";
  const bool is_option = !per_key && input != "q";
  Allowance& allowance = form.allowances.outputs.at(name);
  const auto elements = static_cast<double>(allowance.budget.size());
  double terms = per_key ? rows / static_cast<double>(problem.dim("B") * problem.dim("Hkv")) : keys;
  terms = is_option ? rows * keys / elements : terms;
  // The heads of a group may be summed from rounded parts.
  const double roundings =
      model.unit(Role::query) + model.unit(Role::summand) + shared.step +
      std::max({model.narrowing("q"), model.narrowing("k"), model.narrowing(kGradOut)});
  const double relative = std::expm1(roundings + model.a * (terms + kFew));
  const double variance =
      rounding_variance(roundings + shared.operand) + summation_variance(terms + 2, model.u);
  const auto* values = reinterpret_cast<const double*>(form.values.at(name).data());
  for (size_t i = 0; i < allowance.budget.size(); ++i) {
    double& budget = allowance.budget[i];
    budget += relative * (allowance.magnitude[i] + budget);
    // The errors behind a bias, slope or sink are not independent, so only their bound is known.
    allowance.sigma[i] =
        is_option ? square(budget) : allowance.sigma[i] + variance * square(values[i]);
  }
  allowance.independent_rows = rows;
  allowance.longest_sum = std::max(terms, keys);
  allowance.may_lean = weights_may_lean(problem, model);
}

}  // namespace

ClosedForm softmax_gradient_budget(const Problem& problem, const Precision& precision) {
  const GradientModel shared(problem, precision);
  ClosedForm form = empty_gradient_form(problem);
  const int64_t key_heads = problem.dim("B") * problem.dim("Hkv");
  const int64_t group = problem.dim("Hq") / problem.dim("Hkv");
  std::vector<RangeWatch> ranges(key_heads);
  std::atomic<bool> tame = true;
  const auto sweep = [&](int64_t index) {
    const int64_t b = index / problem.dim("Hkv");
    const int64_t key_head = index % problem.dim("Hkv");
    const KeyHead head(problem, b, key_head);
    for (int64_t h = key_head * group; h < (key_head + 1) * group; ++h) {
      for (int64_t first = 0; first < problem.dim("Lq"); first += fast::kPanelWidth) {
        if (!GradientPanel(shared, head, form, b, h, first).run(ranges[index])) {
          tame = false;
        }
      }
    }
  };
  // Heads add to the gradients of the options that they share, and must do so in one order.
  const bool shares_options = form.values.size() > 3;
  const int64_t tasks = shares_options ? 1 : key_heads;
  parallel_for(tasks, [&](int64_t task) {
    for (int64_t index = task; index < key_heads; index += tasks) {
      sweep(index);
    }
  });
  for (const auto& [name, values] : form.values) {
    add_last_sum(shared, name, form);
  }
  finish_gradient_form(form, ranges, precision, tame);
  return form;
}

}  // namespace attncheck::reference
