#include "reference/budgets/softmax_gradient_panel.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include "reference/selected_keys.h"

namespace attncheck::reference {
namespace {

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

class GradientPanel {
 public:
  GradientPanel(const GradientModel& shared, const KeyHead& head, ClosedForm& form, int64_t b,
                int64_t h, int64_t first)
      : g_(shared),
        head_(head),
        form_(form),
        rows_(shared.problem, head, b, h, first),
        q_(moments_of(rows_.of(shared.problem.input("q")), wild_q_, shared.scale)),
        b_(b),
        h_(h),
        first_(first) {}

  bool run(RangeWatch& range) {
    products_.grad_out = moments_of(rows_.of(g_.problem.input(kGradOut)), wild_q_);
    products_.raw = products_.against(head_.k, q_);
    products_.dp = products_.against(head_.v, products_.grad_out);
    for (int64_t i = 0; i < rows_.count; ++i) {
      weigh(i);
    }
    products_.out = products_.over_keys(head_.v, head_.v.values, p_.values);
    for (int64_t i = 0; i < rows_.count; ++i) {
      differentiate_row(i, range);
    }
    const int64_t key_heads = g_.problem.dim("Hkv");
    const int64_t key_head = b_ * key_heads + h_ / (g_.problem.dim("Hq") / key_heads);
    const int64_t key_row = key_head * g_.problem.dim("Lk") + products_.first_key;
    add_over_queries(dt_, q_, {form_, "k", key_row * q_.columns});
    add_over_queries(p_, products_.grad_out, {form_, "v", key_row * products_.grad_out.columns});
    write_grad_q();
    return !read_wild_;
  }

 private:
  bool reads_wild(int64_t i) const {
    const auto seen = [&](const WildValue& wild) { return rows_.sees(i, wild.key); };
    return rows_.has_wild_options || std::ranges::any_of(head_.wild_k, seen) ||
           std::ranges::any_of(head_.wild_v, seen) ||
           std::ranges::count(wild_q_, i, &WildValue::key) > 0;
  }

  void weigh(int64_t i) {
    const GradientRow& row = weighed_.emplace_back(g_, head_, rows_, products_, i);
    for (const Pair& pair : row.pairs()) {
      const int64_t at = products_.place(pair.key, i);
      const double factor = dropout_.factor(i, pair.key);
      p_.values[at] = p_.sizes[at] = factor * pair.weight;
      products_.dp.values[at] *= factor;
      products_.dp.sizes[at] *= factor;
      products_.dp.squares[at] *= square(factor);
      read_wild_ = read_wild_ || std::isnan(pair.score);
    }
    read_wild_ = read_wild_ || (!row.pairs().empty() && reads_wild(i));
  }

  void differentiate_row(int64_t i, RangeWatch& range) {
    GradientRow& row = weighed_[i];
    if (row.pairs().empty()) {
      return;
    }
    const int64_t group = g_.problem.dim("Hq") / g_.problem.dim("Hkv");
    const DifferentiatedRow common =
        row.differentiate(static_cast<double>(g_.problem.dim("Lq") * group));
    deltas_[i] = common.of_delta;
    const GradientSums bias(form_, "bias", 0);
    const GradientSums slopes(form_, "alibi_slopes",
                              slope_row(g_.problem, b_) * g_.problem.dim("Hq") + h_);
    for (const Pair& pair : row.pairs()) {
      const int64_t at = products_.place(pair.key, i);
      const PairGradient gradient = differentiate_pair(g_, common, pair, products_.dp.values[at]);
      const double factor = dropout_.factor(i, pair.key);
      const double distance = rows_.distance(i, pair.key);
      p_.errors[at] = factor * pair.weight_error;
      p_.variances[at] = square(factor) * gradient.p_variance;
      dt_.values[at] = gradient.dt;
      dt_.sizes[at] = std::abs(gradient.dt);
      dt_.errors[at] = gradient.dt_error;
      dt_.variances[at] = gradient.dt_variance;
      by_delta_[at] = gradient.by_delta;
      errors_beside_delta_[at] = gradient.error_beside_delta;
      variances_beside_delta_[at] = gradient.variance_beside_delta;
      bias.add(rows_.place_in_bias(i, pair.key), gradient.ds, gradient.ds_error);
      slopes.add(0, -gradient.ds * distance, gradient.ds_error * distance);
      range.note(Role::operand, gradient.operand_size);
      range.note(Role::intermediate, gradient.intermediate_size);
    }
    if (rows_.sink != -INFINITY) {
      const Rounded term = sink_gradient(g_, row.weighed(), common);
      GradientSums(form_, "sinks", h_).add(0, term.value, term.error);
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

  void write_grad_q() const {
    const fast::Moments& k = head_.k;
    const Grid values = products_.over_keys(k, k.values, dt_.values);
    const Grid sizes = products_.over_keys(k, k.sizes, dt_.sizes);
    const Grid errors = products_.over_keys(k, k.sizes, errors_beside_delta_);
    const Grid variances = products_.over_keys(k, k.squares, variances_beside_delta_);
    const Grid mean_key = products_.over_keys(k, k.values, by_delta_);
    const int64_t first_row = (b_ * g_.problem.dim("Hq") + h_) * g_.problem.dim("Lq") + first_;
    const GradientSums sums(form_, "q", first_row * k.columns);
    for (int64_t to = 0; to < rows_.count * k.columns; ++to) {
      const int64_t at = to % k.columns * width_ + to / k.columns;
      const ElementAnswer answer =
          grad_q_answer(g_.scale, {values[at], errors[at], variances[at], sizes[at]}, mean_key[at],
                        deltas_[to / k.columns]);
      sums.values[to] = answer.value;
      sums.magnitudes[to] = answer.magnitude;
      sums.budgets[to] = answer.budget;
      sums.variances[to] = answer.sigma;
    }
  }

  const GradientModel& g_;
  const KeyHead& head_;
  ClosedForm& form_;
  QueryRows rows_;
  DropoutRows dropout_{g_.problem, rows_};
  PanelProducts products_{rows_};
  int64_t width_ = products_.width;
  int64_t keys_ = products_.keys;
  std::vector<WildValue> wild_q_;  // in `q` or `grad_out`
  fast::Moments q_;                // scaled
  int64_t b_;
  int64_t h_;
  int64_t first_;
  bool read_wild_ = false;
  std::vector<GradientRow> weighed_;
  std::array<Spread, fast::kPanelWidth> deltas_;
  Factors p_{static_cast<size_t>(keys_ * width_)};
  Factors dt_{p_.values.size()};
  Grid by_delta_ = Grid(p_.values.size());
  Grid errors_beside_delta_ = Grid(p_.values.size());
  Grid variances_beside_delta_ = Grid(p_.values.size());
};

}  // namespace

bool add_panel(const GradientModel& shared, const KeyHead& head, PanelPlace place, ClosedForm& form,
               RangeWatch& range) {
  return GradientPanel(shared, head, form, place.b, place.h, place.first).run(range);
}

}  // namespace attncheck::reference
