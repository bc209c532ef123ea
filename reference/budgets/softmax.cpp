// Softmax's outputs and budgets, from the sums of the tiled sweep.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <mutex>
#include <numbers>

#include "core/parallel.h"
#include "core/slicing.h"
#include "reference/budgets/budgets.h"
#include "reference/budgets/dropout_model.h"
#include "reference/budgets/error_model.h"
#include "reference/budgets/sigmoid.h"
#include "reference/budgets/softmax_model.h"
#include "reference/quantized/softmax.h"
#include "reference/table.h"

namespace attncheck::reference {
namespace {

using fast::kPanelWidth;

double lse_of(const fast::SweepResult& sums, int64_t i) {
  return sums.top[i] + std::log(sums.total[i]);
}

// Where the panels of all heads leave their results.
struct Shared {
  const Problem& problem;
  const ErrorModel& model;
  ClosedForm& form;
  std::atomic<bool> read_wild = false;
  std::mutex mutex = {};
  RangeWatch range = {};
};

// Up to kPanelWidth queries of one head.
class QueryPanel {
 public:
  QueryPanel(Shared& shared, const KeyHead& head, int64_t b, int64_t h, int64_t first)
      : shared_(shared),
        problem_(shared.problem),
        model_(shared.model),
        head_(head),
        rows_(problem_, head.keys, b, h, first),
        count_(rows_.count),
        width_(fast::panel_width_for(count_)),
        first_row_((b * problem_.dim("Hq") + h) * problem_.dim("Lq") + first) {
    wild_rows_.fill(rows_.has_wild_options);
    load_queries(rows_.of(problem_.input("q")).values());
  }

  void run() {
    fast::SweepInput input{head_.k, head_.v, head_.key_sizes, queries_.data(), width_};
    input.first_key = rows_.first_visible(0);
    input.end_key = std::max(input.first_key, rows_.end_visible(count_ - 1));
    for (int64_t i = 0; i < count_; ++i) {
      input.first_visible[i] = static_cast<double>(rows_.first_visible(i));
      input.end_visible[i] = static_cast<double>(rows_.end_visible(i));
    }
    if (const auto& score_mod = problem_.mods.score) {
      score_mod_.emplace(*score_mod, std::vector{score_mod->result}, StepRounding(model_));
      input.modify = [this](int64_t first, int64_t count, const fast::ScoreTile& tile) {
        for (int64_t i = 0; i < count_; ++i) {
          modify_row(*score_mod_, i, {first, first + count}, tile);
        }
      };
    }
    if (rows_.has_offsets() || input.modify) {
      input.offsets = [this](int64_t first, int64_t count, double* panel) {
        fill_offsets(first, count, panel);
      };
    }
    if (dropout_.any()) {
      input.factors = [this](int64_t first, int64_t count, double* panel) {
        fill_factors(first, count, panel);
      };
    }
    input.softcap = problem_.params.real("softcap");
    input.sink = rows_.sink;
    input.base = rows_.base;
    input.errors = score_errors(problem_, model_);
    input.weight_variance = [this](double keys) { return weight_variance(keys); };
    input.tiny = gradual_underflow(Role::operand);
    input.least_term = std::max(flush_threshold(Role::operand), flush_threshold(Role::summand));
    input.least_weight = flush_threshold(Role::intermediate);
    const fast::SweepResult sums = fast::sweep_softmax(input);
    for (int64_t i = 0; i < count_; ++i) {
      write_out(sums, i);
      write_lse(sums, i);
      mark_wild(i);
      note_raw_score(sums.largest_score[i]);
      range_.note(Role::score, sums.keys[i] > 0 ? std::abs(sums.top[i]) : 0);
    }
    const std::lock_guard lock(shared_.mutex);
    shared_.range.merge(range_);
  }

 private:
  void load_queries(const std::vector<double>& q) {
    const int64_t d = head_.k.columns;
    queries_.resize(d * width_);
    for (int64_t i = 0; i < count_ * d; ++i) {
      const double scaled = scale_ * q[i];
      wild_rows_[i / d] = wild_rows_[i / d] || is_wild(scaled);
      queries_[i % d * width_ + i / d] = is_wild(scaled) ? 0 : scaled;
      // A kernel that uses exp2 folds log2(e) into the scale.
      range_.note(Role::query, std::abs(scaled) * std::numbers::log2e);
    }
  }

  void fill_offsets(int64_t first, int64_t count, double* panel) {
    std::fill_n(panel, count * width_, -INFINITY);
    for (int64_t i = 0; i < count_; ++i) {
      for (int64_t j = first; j < first + count; ++j) {
        if (!rows_.sees(i, j)) {
          continue;
        }
        const double offset = rows_.offset(i, j);
        wild_rows_[i] = wild_rows_[i] || std::isnan(offset);
        panel[(j - first) * width_ + i] = std::isnan(offset) ? 0 : offset;
      }
    }
  }

  void fill_factors(int64_t first, int64_t count, double* panel) const {
    for (int64_t at = 0; at < count * width_; ++at) {
      panel[at] = at % width_ < count_ ? dropout_.factor(at % width_, first + at / width_) : 0;
    }
  }

  // Eager code stores q·k before it is scaled.
  void note_raw_score(double size) {
    range_.note(Role::score, size * std::max(1.0, 1 / std::abs(scale_)));
  }

  void modify_row(RunningError& score_mod, int64_t i, Range keys, const fast::ScoreTile& tile) {
    const auto place = [&, first = keys.begin](int64_t j) { return (j - first) * width_ + i; };
    while (keys.size() > 0 && !rows_.sees(i, keys.begin)) {
      ++keys.begin;
    }
    raw_scores_.clear();
    for (int64_t j = keys.begin; j < keys.end; ++j) {
      const int64_t at = place(j);
      raw_scores_.push_back({tile.scores[at], tile.errors[at], std::sqrt(tile.variances[at])});
    }
    score_mod.evaluate(rows_.position(i, keys.begin), raw_scores_);
    for (int64_t j = keys.begin; j < keys.end; ++j) {
      if (!rows_.sees(i, j)) {
        continue;
      }
      const int64_t at = place(j);
      note_raw_score(std::abs(tile.scores[at]));
      const Rounded& result = score_mod.at(problem_.mods.score->result, j - keys.begin);
      unbounded_rows_[i] = unbounded_rows_[i] || !result.is_bounded();
      const bool counts = result.is_bounded() && result.value != -INFINITY;
      tile.scores[at] = counts ? std::max(result.value, kLowestScore) : 0;
      tile.errors[at] = counts ? result.error : 0;
      tile.variances[at] = counts ? square(result.sigma) : 0;
      tile.offsets[at] = counts ? tile.offsets[at] : -INFINITY;
    }
  }

  // A weight has one kind of underflow or the other.
  double flush_threshold(Role role) const {
    return model_.format(role).flushes ? model_.format(role).tiny : 0;
  }
  double gradual_underflow(Role role) const {
    return model_.format(role).flushes ? 0 : model_.format(role).tiny;
  }

  double drift_of_values(double keys) const {
    return summation_drift(keys, model_.unit(Role::values));
  }

  // A narrow sum of values that rounds to nearest drifts only with the part that they have in
  // common. After a peak, each of its roundings is at full size.
  double weight_variance(double keys) const {
    const double drift = model_.format(Role::values).truncates ? drift_of_values(keys) : 0;
    return rounding_variance(weight_rounding_) + summation_variance(keys + 2, model_.u) +
           keys * rounding_variance(model_.unit(Role::values)) + square(drift);
  }

  Spread merging(const fast::SweepResult& sums, int64_t i) const {
    const double rest = 1 - 1 / sums.total[i] + sums.errors[i] + sums.top_error[i];
    const double keys = sums.keys[i] + (rows_.sink == -INFINITY ? 0 : 1);
    return merging_spread(model_, lse_of(sums, i), keys,
                          std::min(rest, weight_of_the_rest(sums, i)));
  }

  // Weights that are made as exp(s − lse) all share the error of lse, and nothing divides it out.
  // It is rounded once, and again on its way to base 2 and back, as the score is.
  Spread shared_by_weights(const fast::SweepResult& sums, int64_t i) const {
    const Spread merges = merging(sums, i);
    const double own = model_.a * std::abs(lse_of(sums, i));
    return {2 * own + merges.error, rounding_variance(own) + merges.variance};
  }

  double sink_error(const fast::SweepResult& sums, int64_t i) const {
    if (rows_.sink == -INFINITY) {
      return 0;
    }
    const double delta = rows_.sink_error(model_, sums.top[i]);
    const double log_weight = rows_.sink - sums.top[i] - std::log(sums.total[i]);
    return std::min(1.0, std::exp(log_weight + delta) * std::min(delta, 1.0));
  }

  // The most weight that rounding can give to all but the top score. It stays small, however wrong
  // the scores are, as long as the top one leads by more than their errors.
  double weight_of_the_rest(const fast::SweepResult& sums, int64_t i) const {
    double challenge = sums.challenge[i];
    double top_delta = sums.top_delta[i];
    if (sums.top_key[i] < 0) {
      top_delta = rows_.sink_error(model_, sums.top[i]);
    } else if (rows_.sink != -INFINITY) {
      challenge =
          std::max(challenge, rows_.sink + rows_.sink_error(model_, sums.top[i]) - sums.top[i]);
    }
    const double rest = sums.keys[i] * std::exp(challenge + top_delta);
    // A fused multiply-add leaves the top score's own rounding in its exponent.
    const bool top_stays_in_range = model_.a * std::abs(sums.top[i]) < 1;
    return rest < 1 && top_stays_in_range ? rest : kAnyNumber;
  }

  void write_out(const fast::SweepResult& sums, int64_t i) {
    Allowance& out = shared_.form.allowances.outputs.at("out");
    auto* values = reinterpret_cast<double*>(shared_.form.values.at("out").data());
    const int64_t dv = head_.v.columns;
    const double keys = sums.keys[i];
    if (keys == 0) {
      return;
    }
    const Spread shared = shared_by_weights(sums, i);
    const double in_values = model_.unit(Role::values) * keys;
    // Past 1, `largest` is the tighter bound.
    const double relative =
        std::expm1(weight_rounding_ + model_.a * (keys + kFew) + std::min(in_values, 1.0));
    // The rounding of a dequantized v is no part of the denominator.
    const double of_values = problem_.input("v").dtype() == DType::f64 ? model_.narrowing("v") : 0;
    const double unnormalized = std::expm1(std::min(shared.error, 1.0));
    const double tiny = gradual_underflow(Role::operand);
    const double floor =
        in_values > 0 ? dropout_.gain * keys * model_.format(Role::values).tiny : 0;
    const double largest = largest_value_ * (1 + weight_sum_error(model_, keys, lse_of(sums, i)));
    // The perturbed weights sum to at least exp(−Σ p·δ).
    const double growth = std::exp(sums.mean_delta[i]);
    const double others = sums.errors[i] + sums.flushed[i] + sink_error(sums, i);
    const double rest = weight_of_the_rest(sums, i);
    const auto top_key = static_cast<int64_t>(sums.top_key[i]);
    const double top_weight = top_key < 0 ? 0 : 1 / sums.total[i];
    // Roundings of equal weights, and of their sum, do not average out.
    const double common_variance = weight_variance(keys) + square(drift_of_values(keys)) +
                                   shared.variance +
                                   square(sums.mean_sigma[i] * sink_share(sums, i));
    for (int64_t c = 0; c < dv; ++c) {
      const int64_t at = c * width_ + i;
      const int64_t position = (first_row_ + i) * dv + c;
      const double o = sums.out[at];
      const double size = std::abs(o);
      const double top_value =
          top_key < 0 ? 0 : dropout_.factor(i, top_key) * head_.v.values[top_key * dv + c];
      const double to_top = std::abs(top_value - o);
      const double by_key =
          std::isfinite(growth)
              ? growth * (sums.spread[at] + others * size + sums.top_error[i] * to_top)
              : kAnyNumber;
      const double by_lead = to_top + (rest + tiny * keys) * (largest_value_ + size);
      const Spread merges =
          interpolation_spread(model_, keys, dropout_.gain * largest_seen_[i * dv + c]);
      values[position] = o;
      // by_lead is ∞·0 where every value is 0.
      const double budget = (by_lead < by_key || std::isnan(by_key) ? by_lead : by_key) +
                            relative * (sums.sizes[at] + size) - of_values * size +
                            unnormalized * sums.sizes[at] + tiny * keys * size + merges.error;
      out.budget[position] = std::fmin(budget, largest + size) + floor;
      // Weights that are flushed all err to one side.
      const double lost = sums.flushed[i] * (size + std::abs(head_.value_means[c]));
      // The sweep weighs a key's error by its value. What counts is the value's distance from o,
      // which is far more for a model's first token: it has the top score, and a value near 0.
      const double unswept = square(to_top) - square((1 - top_weight) * top_value);
      out.sigma[position] = sums.variance[at] + square(o) * common_variance + square(lost) +
                            square(floor / 16) / keys + merges.variance +
                            square(top_weight * sums.mean_sigma[i]) * std::max(unswept, 0.0);
      out.magnitude[position] = sums.sizes[at];
      range_.note(Role::accumulator, sums.sizes[at] * sums.total[i]);
    }
    // Until a higher score or the sink is met, every key may have the weight 1.
    range_.note(Role::values, keys * largest_value_);
  }

  // An error common to all scores cancels, except against the sink.
  double sink_share(const fast::SweepResult& sums, int64_t i) const {
    return rows_.sink == -INFINITY ? 0 : std::exp(rows_.sink - sums.top[i]) / sums.total[i];
  }

  // However wrong the scores are, lse lies between the largest of them and ln n above it.
  double farthest_lse(const fast::SweepResult& sums, int64_t i) const {
    // So large a score may overflow on its way to base 2.
    if (model_.a * std::abs(sums.top[i]) >= 1) {
      return kAnyNumber;
    }
    const double sink = rows_.sink == -INFINITY ? 0 : rows_.sink_error(model_, sums.top[i]);
    return std::max({sums.top_delta[i], sums.challenge[i], sink}) + std::log1p(sums.keys[i]);
  }

  void write_lse(const fast::SweepResult& sums, int64_t i) {
    Allowance& allowance = shared_.form.allowances.outputs.at("lse");
    const int64_t row = first_row_ + i;
    double& value = reinterpret_cast<double*>(shared_.form.values.at("lse").data())[row];
    if (sums.total[i] == 0) {
      value = problem_.params.word("lse_empty") == "inf" ? INFINITY : -INFINITY;
      return;
    }
    const double lse = lse_of(sums, i);
    const double sizes = 1 + std::abs(sums.top[i]) + std::abs(lse);
    const double keys = sums.keys[i];
    const double terms = model_.unit(Role::summand) + 2 * model_.unit(Role::intermediate);
    const double last_steps = (kFew * model_.a + 2 * model_.unit(Role::intermediate)) * sizes;
    const double errors = sums.errors[i] + sums.top_error[i] + sink_error(sums, i);
    // Each e is capped at 1, so past that the sum says nothing.
    const double scores = errors < 1 ? std::max(errors, sums.mean_delta[i]) : farthest_lse(sums, i);
    const Spread merges = merging(sums, i);
    const double flushed = -std::log1p(-std::min(sums.flushed[i], 1 - 1 / sums.total[i]));
    const double base = problem_.params.word("lse_base") == "2" ? std::numbers::log2e : 1;
    value = base * lse;
    allowance.budget[row] = base * (scores + terms + last_steps + merges.error + flushed +
                                    keys * (model_.a + gradual_underflow(Role::summand)));
    allowance.sigma[row] =
        square(base) *
        (square(sums.mean_sigma[i]) + merges.variance + square(flushed) + rounding_variance(terms) +
         rounding_variance(last_steps / kFew) + summation_variance(keys, model_.u));
    allowance.magnitude[row] = 1;
  }

  void mark_wild(int64_t i) {
    Allowance& out = shared_.form.allowances.outputs.at("out");
    const int64_t first = (first_row_ + i) * head_.v.columns;
    const auto seen = [&](const WildValue& wild) { return rows_.sees(i, wild.key); };
    if (wild_rows_[i] || std::any_of(head_.wild_k.begin(), head_.wild_k.end(), seen)) {
      shared_.read_wild = true;
      std::fill_n(out.budget.begin() + first, head_.v.columns, kAnyNumber);
      shared_.form.allowances.outputs.at("lse").budget[first_row_ + i] = kAnyNumber;
    }
    for (const WildValue& wild : head_.wild_v) {
      if (seen(wild)) {
        shared_.read_wild = true;
        out.budget[first + wild.channel] = kAnyNumber;
      }
    }
    // A step of score_mod may overflow or leave its domain, and so give NaN.
    if (unbounded_rows_[i]) {
      shared_.read_wild = true;
      std::fill_n(out.budget.begin() + first, head_.v.columns, kUnjudged);
      shared_.form.allowances.outputs.at("lse").budget[first_row_ + i] = kUnjudged;
    }
  }

  Shared& shared_;
  const Problem& problem_;
  const ErrorModel& model_;
  const KeyHead& head_;
  QueryRows rows_;
  int64_t count_;
  int64_t width_;
  int64_t first_row_;  // among all rows of `out`
  double scale_ = problem_.params.real("scale");
  DropoutRows dropout_{problem_, rows_};
  double weight_rounding_ = weight_rounding(model_) + dropout_rounding(problem_, model_);
  double largest_value_ =
      head_.largest_value * dropout_.gain * (1 + dropout_rounding(problem_, model_));
  std::vector<double> queries_;
  std::vector<double> largest_seen_ = rows_.largest_seen(head_.v);
  std::array<bool, kPanelWidth> wild_rows_ = {};
  std::optional<RunningError> score_mod_;
  std::vector<Rounded> raw_scores_;
  std::array<bool, kPanelWidth> unbounded_rows_ = {};
  RangeWatch range_;
};

// The query heads that read one key head.
void sweep_key_head(Shared& shared, int64_t b, int64_t key_head) {
  const Problem& problem = shared.problem;
  const Origin heads = problem.origin("Hq");
  const int64_t group = heads.whole / problem.dim("Hkv");
  const int64_t first_head = std::max<int64_t>(key_head * group - heads.first, 0);
  const int64_t end_head = std::min((key_head + 1) * group - heads.first, problem.dim("Hq"));
  const int64_t panels = (problem.dim("Lq") + kPanelWidth - 1) / kPanelWidth;
  if (end_head <= first_head || panels == 0) {
    return;
  }
  const KeyHead head(problem, b, key_head);
  parallel_for((end_head - first_head) * panels, [&](int64_t i) {
    // Last rows first: under a causal mask they take longest.
    const int64_t first = (panels - 1 - i % panels) * kPanelWidth;
    QueryPanel(shared, head, b, first_head + i / panels, first).run();
  });
}

void take_lse_without_sinks(Problem problem, const Precision& precision, ClosedForm& form) {
  problem.inputs.erase("sinks");
  ClosedForm alone = softmax_budget(problem, precision);
  form.allowances.outputs.at("lse") = std::move(alone.allowances.outputs.at("lse"));
  // Both read the same keys, so `form` loses its values too if this has none.
  if (!alone.values.empty()) {
    form.values.at("lse") = alone.values.at("lse");
  }
}

double softmax_work(const Problem& problem) {
  const double queries = count_of(problem, "q") / size_of(problem, "D");
  // About one step in four is a function, or as slow as one.
  const double mod_work = problem.mods.score ? problem.mods.score->size() * kFunctionWork / 4 : 0;
  const double per_key = size_of(problem, "D") + size_of(problem, "Dv") + kFunctionWork + mod_work;
  return queries * size_of(problem, "Lk") * per_key;
}

}  // namespace

ClosedForm softmax_budget(const Problem& problem, const Precision& precision) {
  if (has_sigmoid_weights(problem.params)) {
    return sigmoid_budget(problem, precision);
  }
  const ErrorModel model(problem, precision);
  ClosedForm form;
  for (const TensorSpec& spec : problem.output_specs) {
    form.values[spec.name] = Tensor::zeros(DType::f64, spec.shape);
    Allowance& allowance = form.allowances.outputs[spec.name] = allowance_for(spec);
    allowance.longest_sum = static_cast<double>(problem.dim("Lk"));
    allowance.may_lean = weights_may_lean(problem, model);
  }
  Shared shared{problem, model, form};
  const int64_t key_heads = problem.dim("Hkv");
  const auto sweep = [&](int64_t i) { sweep_key_head(shared, i / key_heads, i % key_heads); };
  // Threads take whole heads where each has too few panels to share, or where there are enough
  // heads to go round and each takes under 100 MB.
  const bool many_small_heads =
      problem.dim("B") * key_heads >= int64_t{4} * thread_count() &&
      problem.dim("Lk") * (problem.dim("D") + problem.dim("Dv")) <= 1 << 21;
  if (problem.dim("Lq") <= kPanelWidth || many_small_heads) {
    parallel_for(problem.dim("B") * key_heads, sweep);
  } else {
    for (int64_t i = 0; i < problem.dim("B") * key_heads; ++i) {
      sweep(i);
    }
  }
  if (problem.find("sinks") != nullptr && !problem.params.flag("lse_sinks")) {
    take_lse_without_sinks(problem, precision, form);
  }
  if (shared.read_wild) {
    form.values.clear();
  }
  form.allowances.out_of_range = shared.range.overflow(precision);
  return form;
}

Entry softmax_entry() {
  return {.work = softmax_work,
          .closed_form = softmax_budget,
          .of_gradients = softmax_gradient_budget,
          .add_quantization = add_quantized_softmax};
}

}  // namespace attncheck::reference
