// Linear attention's gradients and their budgets. With a, b the features, w = [v 1], and g the
// gradient of the sums [numerators denominator], four scans Σ (q·k)·v give everything:
//   sums = (a, b, w) and grad.a = (g, w, b) forward in time
//   grad.b = (w, g, a) and grad.w = (b, a, g) backward
// Each scan takes its operands' errors as independent, since a kernel may recompute any of them.
#include <algorithm>
#include <cmath>

#include "core/parallel.h"
#include "core/vector_loops.h"
#include "reference/budgets/gradient_form.h"
#include "reference/budgets/linear_model.h"

namespace attncheck::reference {
namespace {

// Row-major numbers, and how wrong a kernel's own can be.
struct Uncertain {
  Uncertain(int64_t rows, int64_t width)
      : columns(width), value(rows * width), size(value), error(value), variance(value) {}

  void set(int64_t at, double number, double bound = 0, double spread = 0) {
    value[at] = number;
    size[at] = std::abs(number);
    error[at] = bound;
    variance[at] = spread;
  }

  Uncertain transposed() const {
    const int64_t rows = std::ssize(value) / columns;
    Uncertain result(columns, rows);
    for (int64_t i = 0; i < std::ssize(value); ++i) {
      result.set(i % columns * rows + i / columns, value[i]);
    }
    return result;
  }

  int64_t columns;
  std::vector<double> value;
  std::vector<double> size;  // of a sum, the sizes of its terms
  std::vector<double> error;
  std::vector<double> variance;
};

// Σ k ⊗ v over the tokens so far.
class UncertainScan {
 public:
  // `tiny` bounds one operand's underflow.
  UncertainScan(const ErrorModel& model, double tiny, Uncertain initial, RangeWatch& range)
      : model_(model),
        tiny_(tiny),
        range_(range),
        state_(std::move(initial)),
        squares_(state_.value) {
    std::ranges::transform(squares_, squares_.begin(), square);
  }

  void absorb(const Uncertain& k, const Uncertain& v, int64_t t) {
    const int64_t from = t * width_;
    for (int64_t d = 0; d < depth_; ++d) {
      const double key = k.value[t * depth_ + d];
      const double key_error = k.error[t * depth_ + d];
      const double key_variance = k.variance[t * depth_ + d];
      const int64_t row = d * width_;
      for (int64_t c = 0; c < width_; ++c) {
        const double value = v.value[from + c];
        state_.value[row + c] += key * value;
        state_.size[row + c] += std::abs(key * value);
        squares_[row + c] += square(key * value);
      }
      for (int64_t c = 0; c < width_; ++c) {
        const double size = v.size[from + c];
        state_.error[row + c] += key_error * size + (std::abs(key) + key_error) * v.error[from + c];
        state_.variance[row + c] += key_variance * size * size + key * key * v.variance[from + c];
      }
      key_sums_[d] += key;
      largest_keys_[d] = std::max(largest_keys_[d], std::abs(key));
    }
    for (int64_t c = 0; c < width_; ++c) {
      value_sizes_[c] += v.size[from + c];
    }
    ++tokens_;
  }

  void answer(const Uncertain& q, int64_t t, Uncertain& out) {
    const int64_t to = t * width_;
    const double coherence = coherence_of(&q.value[t * depth_]);
    std::vector<double> terms(width_);
    std::vector<double> squares(width_);
    double query_sizes = 0;
    double largest_weight = 0;
    for (int64_t d = 0; d < depth_; ++d) {
      const double query = q.value[t * depth_ + d];
      const double query_error = q.error[t * depth_ + d];
      const double query_variance = q.variance[t * depth_ + d];
      const int64_t row = d * width_;
      for (int64_t c = 0; c < width_; ++c) {
        out.value[to + c] += query * state_.value[row + c];
        terms[c] += square(query * state_.value[row + c]);
        squares[c] += query * query * squares_[row + c];
      }
      for (int64_t c = 0; c < width_; ++c) {
        out.size[to + c] += std::abs(query) * state_.size[row + c];
        out.error[to + c] += query_error * state_.size[row + c] +
                             (std::abs(query) + query_error) * state_.error[row + c];
      }
      for (int64_t c = 0; c < width_; ++c) {
        out.variance[to + c] += query_variance * square(state_.value[row + c]) +
                                coherence * query * query * state_.variance[row + c];
      }
      query_sizes += std::abs(query);
      largest_weight += std::abs(query) * largest_keys_[d];
    }
    range_.note(Role::operand, std::max(largest_weight, largest_entry()));
    const Rounding rounding = rounding_over(static_cast<double>(depth_));
    for (int64_t c = 0; c < width_; ++c) {
      // Of each weight q·k, and of the state.
      const double underflow = tiny_ * (value_sizes_[c] + query_sizes);
      const double typical =
          std::max({square(out.value[to + c]), terms[c], coherence * squares[c]});
      out.error[to + c] += rounding.relative * (out.size[to + c] + out.error[to + c]) + underflow;
      out.variance[to + c] += rounding.variance * typical + square(underflow / 16) / (1 + tokens_);
      range_.note(Role::intermediate, std::abs(out.value[to + c]));
    }
  }

  Uncertain final_state() const {
    Uncertain result = state_;
    const Rounding rounding = rounding_over(0);
    for (size_t i = 0; i < squares_.size(); ++i) {
      result.error[i] += rounding.relative * (result.size[i] + result.error[i]);
      result.variance[i] += rounding.variance * std::max(square(result.value[i]), squares_[i]);
    }
    return result;
  }

 private:
  struct Rounding {
    double relative;
    double variance;
  };

  // q, k, v, and the state or the weights are operands.
  Rounding rounding_over(double depth) const {
    const double operand = model_.unit(Role::operand);
    const double state = model_.unit(Role::state);
    Rounding rounding{(tokens_ + 2) * (model_.a + state) + model_.a * (depth + kFew),
                      summation_variance(tokens_ + 2, std::max(model_.u, state)) +
                          summation_variance(depth + kFew, model_.u)};
    for (const double unit : {operand, operand, operand, operand, model_.unit(Role::query),
                              2 * model_.unit(Role::intermediate)}) {
      rounding.relative += unit;
      rounding.variance += rounding_variance(unit);
    }
    return {std::expm1(rounding.relative), rounding.variance};
  }

  // From 1 for signed channels to their number for positive ones: how far they add up.
  double coherence_of(const double* query) const {
    double sum = 0;
    double squares = 0;
    for (int64_t d = 0; d < depth_; ++d) {
      sum += query[d] * key_sums_[d];
      squares += square(query[d] * key_sums_[d]);
    }
    return squares > 0 ? std::max(1.0, square(sum) / squares) : 1;
  }

  // Only f16 is narrow enough to be worth the pass.
  double largest_entry() const {
    if (model_.format(Role::operand).largest > format_of(DType::f16).largest) {
      return 0;
    }
    return largest_size_up_to(INFINITY, state_.value);
  }

  const ErrorModel& model_;
  double tiny_;
  RangeWatch& range_;
  Uncertain state_;
  std::vector<double> squares_;
  int64_t width_ = state_.columns;
  int64_t depth_ = std::ssize(squares_) / width_;
  std::vector<double> key_sums_ = std::vector<double>(depth_);
  std::vector<double> largest_keys_ = std::vector<double>(depth_);
  std::vector<double> value_sizes_ = std::vector<double>(width_);
  double tokens_ = 0;
};

class HeadGradients {
 public:
  HeadGradients(const Problem& problem, const ErrorModel& model, int64_t head, ClosedForm& form,
                RangeWatch& range)
      : problem_(problem), model_(model), head_(head), form_(form), range_(range) {}

  void run() {
    const Uncertain a = features("q", scale_);
    const Uncertain b = features("k", 1);
    const Uncertain w = beside(length_, values_of("v"), std::vector<double>(length_, 1));
    const Uncertain state = beside(depth_, values_of("state_s"), values_of("state_z"));
    const Uncertain g = grad_sums(scan(a, b, w, state, /*backward=*/false).first);
    write(
        "q",
        through_features("q", scale_, scan(g, w, b, state.transposed(), /*backward=*/false).first),
        0, depth_);
    write("k",
          through_features("k", 1, scan(w, g, a, {width_ + 1, depth_}, /*backward=*/true).first), 0,
          depth_);
    const auto [grad_w, grad_state] = scan(b, a, g, {depth_, width_ + 1}, /*backward=*/true);
    write("v", grad_w, 0, width_);
    write("state_s", grad_state, 0, width_);
    write("state_z", grad_state, width_, 1);
  }

 private:
  std::vector<double> values_of(const char* name) const {
    const Tensor* tensor = problem_.find(name);
    const int64_t heads = problem_.dim("H");
    return tensor ? tensor->select(0, head_ / heads).select(0, head_ % heads).values()
                  : std::vector<double>();
  }

  // Either may be empty, for zeros.
  Uncertain beside(int64_t rows, const std::vector<double>& matrix,
                   const std::vector<double>& column) const {
    Uncertain result(rows, width_ + 1);
    for (int64_t i = 0; i < std::ssize(matrix); ++i) {
      result.set(i + i / width_, matrix[i]);
    }
    for (int64_t i = 0; i < std::ssize(column); ++i) {
      result.set(i * (width_ + 1) + width_, column[i]);
    }
    return result;
  }

  void set_operand(Uncertain& operand, int64_t at, double value, double error, double variance) {
    // A flush loses the whole of a value below half of `tiny_`.
    const double usual = tiny_ / (model_.format(Role::operand).flushes ? 2 : 16);
    operand.set(at, value, error + tiny_, variance + square(std::min(std::abs(value), usual)));
    range_.note(Role::operand, std::abs(value));
  }

  Uncertain features(const char* name, double scale) {
    const std::vector<double> x = values_of(name);
    Uncertain result(length_, depth_);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const Feature feature = feature_.of(x[i]);
      const double error = std::abs(scale) * feature.error;
      // The bound adds up several roundings, each at its worst.
      set_operand(result, i, scale * feature.value, error, rounding_variance(error / 2));
    }
    return result;
  }

  // The outputs and the final state.
  std::pair<Uncertain, Uncertain> scan(const Uncertain& q, const Uncertain& k, const Uncertain& v,
                                       Uncertain initial, bool backward) const {
    UncertainScan sums(model_, tiny_, std::move(initial), range_);
    Uncertain out(length_, v.columns);
    const bool causal = problem_.params.flag("causal");
    const auto absorb = [&](int64_t t) { vectorized([&] { sums.absorb(k, v, t); }); };
    for (int64_t t = 0; !causal && t < length_; ++t) {
      absorb(t);
    }
    for (int64_t step = 0; step < length_; ++step) {
      const int64_t t = backward ? length_ - 1 - step : step;
      if (causal) {
        absorb(t);
      }
      vectorized([&] { sums.answer(q, t, out); });
    }
    return {std::move(out), sums.final_state()};
  }

  // 1/denominator, with its relative error.
  struct Reciprocal {
    double value = 1;
    double error = 0;
    double variance = 0;
  };

  Reciprocal reciprocal_of(double den, double error, double variance) const {
    const bool guards = normalize_ == "guard";
    if (normalize_ == "none") {
      return {};
    }
    if (guards && std::abs(den) <= kGuardThreshold) {
      return {0, std::abs(den) + error < kGuardThreshold ? 0 : kUnjudged, 0};
    }
    const double divisor = den + (guards ? kGuardAddend : problem_.params.real("epsilon"));
    const bool is_clear =
        2 * error < std::abs(divisor) && (!guards || std::abs(den) - error > kGuardThreshold);
    const double own = kFew * model_.a + 2 * model_.unit(Role::intermediate);
    return {1 / divisor, is_clear ? error / (std::abs(divisor) - error) + own : kUnjudged,
            variance / square(divisor) + rounding_variance(own)};
  }

  // A kernel may take the denominator's gradient from the rounded `out`.
  Uncertain grad_sums(const Uncertain& sums) {
    const std::vector<double> grad_out = values_of(kGradOut);
    const Format stored = model_.output();
    const auto channels = static_cast<double>(width_);
    const double rounding = stored.unit + model_.unit(Role::intermediate);
    Uncertain g(length_, width_ + 1);
    for (int64_t t = 0; t < length_; ++t) {
      const int64_t last = t * (width_ + 1) + width_;
      const Reciprocal r = reciprocal_of(sums.value[last], sums.error[last], sums.variance[last]);
      double value = 0;
      double error = 0;
      double variance = 0;
      for (int64_t c = 0, at = last - width_; c < width_; ++c, ++at) {
        const double gradient = r.value * grad_out[t * width_ + c];
        const double out = r.value * sums.value[at];
        set_operand(g, at, gradient, std::abs(gradient) * r.error, square(gradient) * r.variance);
        value -= gradient * out;
        error +=
            std::abs(gradient) * (std::abs(r.value) * sums.error[at] +
                                  std::abs(out) * (rounding + model_.a * channels) + stored.tiny);
        variance +=
            square(gradient) *
            (square(r.value) * sums.variance[at] +
             square(out) * (rounding_variance(rounding) + summation_variance(channels, model_.u)));
      }
      if (normalize_ != "none") {
        const double twice = square(1 + r.error) - 1;
        set_operand(g, last, value, error + twice * (std::abs(value) + error),
                    variance + 4 * r.variance * square(value));
      }
    }
    return g;
  }

  Uncertain through_features(const char* name, double scale, Uncertain gradient) const {
    const std::vector<double> x = values_of(name);
    const double own =
        kFew * model_.a + model_.unit(Role::operand) + 2 * model_.unit(Role::intermediate);
    for (size_t i = 0; i < x.size(); ++i) {
      // elu1's slope is its value up to 1, and stays there. Past 2 no rounding reaches the bend.
      const Feature feature = feature_.is_identity() ? Feature{1, 0} : feature_.of(x[i]);
      const double slope = std::min(feature.value, 1.0);
      const double slope_error =
          std::abs(scale) * (own * slope + (feature.value < 2 ? feature.error + tiny_ : 0));
      const double factor = std::abs(scale) * slope;
      gradient.variance[i] = square(factor) * gradient.variance[i] +
                             rounding_variance(slope_error * gradient.value[i]);
      gradient.error[i] =
          (factor + slope_error) * gradient.error[i] + slope_error * std::abs(gradient.value[i]);
      gradient.size[i] *= factor;
      gradient.value[i] *= scale * slope;
    }
    return gradient;
  }

  void write(const char* input, const Uncertain& from, int64_t first_column,
             int64_t columns) const {
    const std::string name = gradient_of(input);
    if (!form_.values.contains(name)) {
      return;
    }
    Allowance& allowance = form_.allowances.outputs.at(name);
    auto* values = reinterpret_cast<double*>(form_.values.at(name).data());
    const int64_t count = std::ssize(from.value) / from.columns * columns;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t at = i / columns * from.columns + first_column + i % columns;
      values[head_ * count + i] = from.value[at];
      allowance.magnitude[head_ * count + i] = from.size[at];
      allowance.budget[head_ * count + i] = from.error[at];
      allowance.sigma[head_ * count + i] = from.variance[at];
    }
  }

  const Problem& problem_;
  const ErrorModel& model_;
  int64_t head_;
  ClosedForm& form_;
  RangeWatch& range_;
  FeatureModel feature_{problem_.params, model_};
  std::string normalize_ = problem_.params.word("normalize");
  double scale_ = problem_.params.real("scale");
  // The scale may come before a rounding or after it.
  double tiny_ = model_.format(Role::operand).tiny *
                 (scale_ == 0 ? 1 : std::max(std::abs(scale_), 1 / std::abs(scale_)));
  int64_t length_ = problem_.dim("L");
  int64_t depth_ = problem_.dim("D");
  int64_t width_ = problem_.dim("Dv");
};

}  // namespace

ClosedForm linear_gradient_budget(const Problem& problem, const Precision& precision) {
  const ErrorModel model(problem, precision);
  ClosedForm form = empty_gradient_form(problem);
  const int64_t heads = problem.dim("B") * problem.dim("H");
  std::vector<RangeWatch> ranges(heads);
  parallel_for(
      heads, [&](int64_t head) { HeadGradients(problem, model, head, form, ranges[head]).run(); });
  bool tame = true;
  for (auto& [name, allowance] : form.allowances.outputs) {
    // All rows of a head read one state, and share its errors.
    allowance.independent_rows =
        static_cast<double>(heads * std::min(problem.dim("D"), problem.dim("Dv")));
    allowance.longest_sum =
        static_cast<double>(problem.dim("L") + problem.dim("D") + problem.dim("Dv"));
    tame = tame && !find_element(form.values.at(name), [](double x) { return !std::isfinite(x); });
  }
  finish_gradient_form(form, ranges, precision, tame);
  return form;
}

}  // namespace attncheck::reference
