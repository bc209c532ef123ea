// out = Σ w·v, with w = sigmoid(s). Nothing is divided out, so each weight's error counts in full.
#include "reference/budgets/sigmoid.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numbers>

#include "core/parallel.h"
#include "reference/budgets/dropout_model.h"

namespace attncheck::reference {
namespace {

// w·(1 − w), without the cancellation.
double sigmoid_slope(double score) {
  const double small = std::exp(-std::abs(score));
  return small / square(1 + small);
}

// Up to kPanelWidth queries of one head.
class SigmoidPanel {
 public:
  SigmoidPanel(const GradientModel& shared, const KeyHead& head, int64_t b, int64_t h,
               int64_t first)
      : g_(shared),
        head_(head),
        rows_(shared.problem, head, b, h, first),
        first_row_((b * shared.problem.dim("Hq") + h) * shared.problem.dim("Lq") + first),
        q_(moments_of(rows_.of(shared.problem.input("q")), wild_q_, shared.scale)) {}

  // False if a query reads something wild.
  bool run(ClosedForm& form, RangeWatch& range) {
    products_.raw = products_.against(head_.k, q_);
    for (int64_t i = 0; i < rows_.count; ++i) {
      weigh(i, range);
    }
    for (const double size : q_.sizes) {
      // A kernel that uses exp2 folds log2(e) into the scale.
      range.note(Role::query, size * std::numbers::log2e);
    }
    write_out(form, range);
    return mark_wild(form.allowances.outputs.at("out"));
  }

 private:
  struct RowSums {
    double keys = 0;
    double weight = 0;
    double sigma = 0;  // Σ of the weights' standard deviations
    bool is_wild = false;
  };

  // Of the roundings between a weight and the sum that it ends in.
  double relative_variance(double keys) const {
    const ErrorModel& model = g_.model;
    return rounding_variance(g_.operand + model.narrowing("v")) +
           summation_variance(keys + 2, model.u) +
           summation_variance(2 * keys, model.unit(Role::values));
  }

  void weigh(int64_t i, RangeWatch& range) {
    const GradientRow row(g_, head_, rows_, products_, i);
    RowSums& sums = row_sums_[i];
    sums.keys = static_cast<double>(row.pairs().size());
    const double relative = relative_variance(sums.keys);
    for (const Pair& pair : row.pairs()) {
      const int64_t at = products_.place(pair.key, i);
      const double factor = dropout_.factor(i, pair.key);
      const double variance = square(pair.slope) * pair.score_variance + pair.weight_noise;
      const double underflow = usual_underflow(g_.model.format(Role::operand), pair.weight);
      sums.is_wild = sums.is_wild || std::isnan(pair.score);
      sums.weight += pair.weight;
      sums.sigma += std::sqrt(variance);
      weights_[at] = factor * pair.weight;
      errors_[at] = factor * pair.weight_error;
      variances_[at] =
          square(factor) * (variance + square(pair.weight) * relative + square(underflow));
      // Eager code stores q·k before it is scaled.
      range.note(Role::score,
                 std::max(std::abs(products_.raw.values[at]) * g_.unscaled, pair.score));
    }
  }

  void write_out(ClosedForm& form, RangeWatch& range) const {
    const ErrorModel& model = g_.model;
    const fast::Moments& v = head_.v;
    const Grid values = products_.over_keys(v, v.values, weights_);
    const Grid sizes = products_.over_keys(v, v.sizes, weights_);
    const Grid errors = products_.over_keys(v, v.sizes, errors_);
    const Grid variances = products_.over_keys(v, v.squares, variances_);
    Allowance& allowance = form.allowances.outputs.at("out");
    auto* out = reinterpret_cast<double*>(form.values.at("out").data());
    for (int64_t i = 0; i < rows_.count; ++i) {
      const RowSums& sums = row_sums_[i];
      const double in_values = model.unit(Role::values) * sums.keys;
      const double relative =
          std::expm1(model.narrowing("v") + model.a * (sums.keys + kFew) + in_values);
      const double floor = in_values > 0 ? sums.keys * model.format(Role::values).tiny : 0;
      // A rounded q moves all of a row's scores alike, and equal weights round alike.
      const double common =
          relative_variance(sums.keys) + (sums.weight > 0 ? square(sums.sigma / sums.weight) : 0);
      for (int64_t c = 0; c < v.columns && sums.keys > 0; ++c) {
        const int64_t at = c * products_.width + i;
        const int64_t position = (first_row_ + i) * v.columns + c;
        out[position] = values[at];
        allowance.budget[position] = errors[at] + relative * (sizes[at] + errors[at]) + floor;
        allowance.sigma[position] =
            variances[at] + common * square(values[at]) + square(floor / 16) / sums.keys;
        allowance.magnitude[position] = sizes[at];
        range.note(Role::accumulator, sizes[at]);
        range.note(Role::values, sizes[at]);
      }
    }
  }

  bool mark_wild(Allowance& allowance) const {
    bool is_tame = true;
    for (int64_t i = 0; i < rows_.count; ++i) {
      const auto row = allowance.budget.begin() + (first_row_ + i) * head_.v.columns;
      const auto seen = [&](const WildValue& wild) { return rows_.sees(i, wild.key); };
      if (row_sums_[i].is_wild || rows_.has_wild_options ||
          std::ranges::any_of(head_.wild_k, seen) ||
          std::ranges::count(wild_q_, i, &WildValue::key) > 0) {
        is_tame = false;
        // A step of score_mod may give NaN.
        std::fill_n(row, head_.v.columns, g_.score_mod ? kUnjudged : kAnyNumber);
      }
      for (const WildValue& wild : head_.wild_v) {
        if (seen(wild)) {
          is_tame = false;
          row[wild.channel] = kAnyNumber;
        }
      }
    }
    return is_tame;
  }

  const GradientModel& g_;
  const KeyHead& head_;
  QueryRows rows_;
  int64_t first_row_;  // among all rows of `out`
  std::vector<WildValue> wild_q_;
  fast::Moments q_;  // scaled
  DropoutRows dropout_{g_.problem, rows_};
  PanelProducts products_{rows_};
  Grid weights_ = Grid(products_.keys * products_.width);
  Grid errors_ = Grid(weights_.size());
  Grid variances_ = Grid(weights_.size());
  std::array<RowSums, fast::kPanelWidth> row_sums_;
};

}  // namespace

void set_sigmoid_weight(const GradientModel& shared, Pair& pair) {
  const ErrorModel& model = shared.model;
  const double small = std::exp(-std::abs(pair.score));
  pair.weight = (pair.score < 0 ? small : 1) / (1 + small);
  pair.slope = sigmoid_slope(pair.score);
  // The slope is steepest nearest to 0, and no steeper than itself, so this bounds how far the
  // score's error moves both.
  const double nearest = std::max(std::abs(pair.score) - pair.score_error, 0.0);
  const double moved = std::min(pair.score_error * sigmoid_slope(nearest), 1.0);
  const double most = pair.weight + moved;
  // As (1 + tanh(s/2))/2, a faint weight has the error of a tanh near −1, however faint it is. An
  // approximate tanh still ends at −1.
  const double approximate = model.unit(Role::tanh) * std::abs(pair.weight - 0.5);
  const double from_tanh = model.a + std::min(approximate, 2 * most);
  const double relative = shared.operand + kFew * model.a;
  pair.weight_error = moved + from_tanh + relative * (most + from_tanh) +
                      underflow_error(model.format(Role::operand), pair.weight, moved + from_tanh);
  pair.weight_noise = rounding_variance(from_tanh);
  // w·(1 − w) may be formed from the rounded weight, and then cancels where that is near 1.
  pair.slope_error = pair.weight_error * (1 + pair.weight_error);
  pair.slope_noise = pair.weight_noise + rounding_variance(relative * square(pair.weight));
}

ClosedForm sigmoid_budget(const Problem& problem, const Precision& precision) {
  const GradientModel shared(problem, precision);
  const TensorSpec& spec = problem.output_specs[0];
  ClosedForm form;
  form.values[spec.name] = Tensor::zeros(DType::f64, spec.shape);
  Allowance& allowance = form.allowances.outputs[spec.name] = allowance_for(spec);
  allowance.longest_sum = static_cast<double>(problem.dim("Lk"));
  allowance.may_lean = weights_may_lean(problem, shared.model);

  const Origin heads = problem.origin("Hq");
  const int64_t group = heads.whole / problem.dim("Hkv");
  std::vector<RangeWatch> ranges(problem.dim("B") * problem.dim("Hkv"));
  std::atomic<bool> is_tame = true;
  parallel_for(std::ssize(ranges), [&](int64_t index) {
    const int64_t b = index / problem.dim("Hkv");
    const int64_t key_head = index % problem.dim("Hkv");
    const int64_t first_head = std::max<int64_t>(key_head * group - heads.first, 0);
    const int64_t end_head = std::min((key_head + 1) * group - heads.first, problem.dim("Hq"));
    if (end_head <= first_head) {
      return;
    }
    const KeyHead head(problem, b, key_head);
    for (int64_t h = first_head; h < end_head; ++h) {
      for (int64_t first = 0; first < problem.dim("Lq"); first += fast::kPanelWidth) {
        if (!SigmoidPanel(shared, head, b, h, first).run(form, ranges[index])) {
          is_tame = false;
        }
      }
    }
  });
  RangeWatch range;
  for (const RangeWatch& own : ranges) {
    range.merge(own);
  }
  form.allowances.out_of_range = range.overflow(precision);
  if (!is_tame) {
    form.values.clear();
  }
  return form;
}

}  // namespace attncheck::reference
