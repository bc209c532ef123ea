// The state is treated as one matrix [D, Dv + 1]: z is the column of S for a constant v = 1, so
// the numerator and the denominator get the same analysis.
#include <algorithm>
#include <cmath>

#include "core/parallel.h"
#include "core/vector_loops.h"
#include "reference/budgets/budgets.h"
#include "reference/budgets/linear_model.h"
#include "reference/table.h"

namespace attncheck::reference {
namespace {

using Vector = std::vector<double>;

// For each entry of the state, sums over the tokens so far.
struct StateSums {
  explicit StateSums(size_t size) : value(size), sizes(size), errors(size), squares(size) {}

  void add_row(int64_t first, Feature b, const Vector& v) {
    for (size_t e = 0; e < v.size(); ++e) {
      value[first + e] += b.value * v[e];
      sizes[first + e] += std::abs(b.value * v[e]);
    }
    for (size_t e = 0; e < v.size(); ++e) {
      errors[first + e] += b.error * std::abs(v[e]);
      squares[first + e] += square(b.value * v[e]);
    }
  }

  Vector value;    // Σ b·v
  Vector sizes;    // Σ |b·v|
  Vector errors;   // Σ error(b)·|v|
  Vector squares;  // Σ (b·v)²
};

// For each column, what a query reads from the state.
struct Reading {
  explicit Reading(size_t size) : value(size), error(size), variance(size), sizes(size) {}

  Vector value;
  Vector error;
  Vector variance;
  Vector sizes;
};

class HeadBudget {
 public:
  HeadBudget(const Problem& problem, const ErrorModel& model, int64_t b, int64_t h)
      : problem_(problem),
        model_(model),
        head_(b * problem.dim("H") + h),
        length_(problem.dim("L")),
        d_(problem.dim("D")),
        dv_(problem.dim("Dv")),
        width_(dv_ + 1),
        feature_(problem.params, model),
        scale_(problem.params.real("scale")),
        normalize_(problem.params.word("normalize")),
        epsilon_(problem.params.real("epsilon")),
        q_(head_values("q", b, h)),
        k_(head_values("k", b, h)),
        v_(head_values("v", b, h)),
        state_(d_ * width_),
        v_sizes_(width_),
        largest_b_(d_) {
    const Vector s = head_values("state_s", b, h);
    const Vector z = head_values("state_z", b, h);
    for (int64_t i = 0; i < d_ * width_; ++i) {
      const int64_t c = i / width_;
      const int64_t e = i % width_;
      const Vector& source = e < dv_ ? s : z;
      state_.value[i] = source.empty() ? 0 : source[e < dv_ ? c * dv_ + e : c];
      state_.sizes[i] = std::abs(state_.value[i]);
      state_.squares[i] = square(state_.value[i]);
    }
  }

  void run(Allowances& allowances) {
    const bool causal = problem_.params.flag("causal");
    const auto take_in = [&](int64_t t) { vectorized([this, t] { absorb(t); }); };
    for (int64_t t = 0; !causal && t < length_; ++t) {
      take_in(t);
    }
    Allowance& out = allowances.outputs.at("out");
    for (int64_t t = 0; t < length_; ++t) {
      if (causal) {
        take_in(t);
      }
      write_row(vectorized([&] { return read(t); }), (head_ * length_ + t) * dv_, out);
    }
    write_states(allowances.outputs.at("final_s"), allowances.outputs.at("final_z"));
  }

  RangeWatch range;
  std::map<int64_t, OtherBranch> other_branches;

 private:
  Vector head_values(const char* name, int64_t b, int64_t h) const {
    const Tensor* tensor = problem_.find(name);
    return tensor ? tensor->select(0, b).select(0, h).values() : Vector();
  }

  void absorb(int64_t t) {
    Vector v(v_.begin() + t * dv_, v_.begin() + (t + 1) * dv_);
    v.push_back(1);
    for (int64_t c = 0; c < d_; ++c) {
      const Feature b = feature_.of(k_[t * d_ + c]);
      largest_b_[c] = std::max(largest_b_[c], std::abs(b.value));
      state_.add_row(c * width_, b, v);
    }
    for (int64_t e = 0; e < width_; ++e) {
      v_sizes_[e] += std::abs(v[e]);
    }
    ++tokens_;
  }

  // The relative error of the state from summing `tokens_` terms, and its variance.
  double summing_error() const { return (tokens_ + 2) * (model_.a + model_.unit(Role::state)); }
  double summing_variance() const {
    return summation_variance(tokens_ + 2, std::max(model_.u, model_.unit(Role::state)));
  }

  // A stored k with no feature map is no computed value, and is rounded only by narrowing.
  double key_rounding(Role role) const {
    return feature_.changes_nothing() ? model_.narrowing("k") : model_.unit(role);
  }

  Reading read(int64_t t) {
    Reading reading(width_);
    Vector squares(width_);     // Σ_c a²·Σ(b·v)²
    Vector terms(width_);       // Σ_c (a·S)²
    Vector own_errors(width_);  // from the features
    double a_sizes = 0;
    double largest_weight = 0;
    const double tiny = model_.format(Role::operand).tiny;
    for (int64_t c = 0; c < d_; ++c) {
      const Feature phi = feature_.of(q_[t * d_ + c]);
      const double a = scale_ * phi.value;
      const double a_error = std::abs(scale_) * (phi.error + tiny) + tiny;
      range.note(Role::operand, std::max({std::abs(a), std::abs(phi.value), largest_b_[c]}));
      a_sizes += std::abs(a);
      largest_weight += std::abs(a) * largest_b_[c];
      const int64_t row = c * width_;
      // In one loop, too many arrays might overlap for the compiler to vectorize it.
      for (int64_t e = 0; e < width_; ++e) {
        reading.value[e] += a * state_.value[row + e];
        terms[e] += square(a * state_.value[row + e]);
      }
      for (int64_t e = 0; e < width_; ++e) {
        reading.sizes[e] += std::abs(a) * state_.sizes[row + e];
        own_errors[e] += a_error * state_.sizes[row + e] + std::abs(a) * state_.errors[row + e];
      }
      for (int64_t e = 0; e < width_; ++e) {
        squares[e] += square(a) * state_.squares[row + e];
      }
    }
    const double largest_state = largest_size_up_to(INFINITY, state_.value);
    range.note(Role::operand,
               std::max(largest_weight * std::max(1.0, 1 / std::abs(scale_)), largest_state));
    range.note(Role::state, largest_state);

    // a, b, and the state or the weights a·b are operands. So is v, which may be narrowed.
    const double roundings[] = {model_.unit(Role::operand),  model_.unit(Role::query),
                                key_rounding(Role::operand), model_.unit(Role::operand),
                                model_.narrowing("v"),       2 * model_.unit(Role::intermediate)};
    const auto depth = static_cast<double>(d_) + kFew;
    double relative = summing_error() + model_.a * depth;
    double relative_variance = summing_variance() + summation_variance(depth, model_.u);
    for (const double unit : roundings) {
      relative += unit;
      relative_variance += rounding_variance(unit);
    }
    relative = std::expm1(relative);
    // From 1 for signed features to D for positive ones: how far the channels add up.
    const double coherence =
        terms[dv_] > 0 ? std::max(1.0, square(reading.value[dv_]) / terms[dv_]) : 1;
    for (int64_t e = 0; e < width_; ++e) {
      // Underflow of each b, of each weight, and of the state.
      const double underflow =
          tiny * ((a_sizes + std::max(1.0, std::abs(scale_))) * v_sizes_[e] + a_sizes + 1);
      const double typical = std::max({square(reading.value[e]), terms[e], coherence * squares[e]});
      const double feature_share = reading.sizes[e] > 0 ? own_errors[e] / reading.sizes[e] : 0;
      reading.error[e] = relative * reading.sizes[e] + (1 + relative) * own_errors[e] + underflow;
      reading.variance[e] = (relative_variance + rounding_variance(feature_share / 4)) * typical +
                            square(underflow / 16) / (1 + tokens_);
      range.note(Role::accumulator, reading.sizes[e]);
      range.note(Role::intermediate, std::abs(reading.value[e]));
    }
    return reading;
  }

  void write_row(const Reading& reading, int64_t first, Allowance& out) {
    const bool guarded = normalize_ == "guard";
    const bool divides = normalize_ != "none";
    const double raw = reading.value[dv_];
    const double addend = guarded ? kGuardAddend : epsilon_;
    const double den = divides ? raw + addend : 1;
    const double step = model_.a + model_.unit(Role::intermediate);
    const double den_error = divides ? reading.error[dv_] + step * (std::abs(den) + addend) : 0;
    const double den_variance = divides ? reading.variance[dv_] : 0;
    const double margin = std::abs(raw) - kGuardThreshold;
    const bool zeroed = guarded && margin <= 0;
    const bool either = guarded && std::abs(margin) <= den_error + step * kGuardThreshold;
    for (int64_t e = 0; e < dv_; ++e) {
      const double value = reading.value[e] / den;
      double budget =
          (reading.error[e] + std::abs(value) * den_error) / (std::abs(den) - den_error) +
          2 * step * std::abs(value);
      if (!(den_error < std::abs(den))) {
        // Without the guard, a denominator that rounds to 0 can give NaN.
        budget = guarded || std::isnan(den_error) ? kAnyNumber : kUnjudged;
      } else if (std::isnan(budget)) {
        budget = kAnyNumber;
      }
      if (either) {
        other_branches[first + e] =
            zeroed ? OtherBranch{std::isfinite(value) ? value : 0, budget} : OtherBranch{0, 0};
      }
      if (!zeroed) {
        out.budget[first + e] = budget;
        out.sigma[first + e] = (reading.variance[e] + square(value) * den_variance) / square(den);
        out.magnitude[first + e] = reading.sizes[e] / std::abs(den);
      }
    }
  }

  void write_states(Allowance& final_s, Allowance& final_z) {
    const double term =
        key_rounding(Role::summand) + model_.narrowing("v") + model_.unit(Role::intermediate);
    const double tiny =
        std::max(model_.format(Role::summand).tiny, model_.format(Role::state).tiny);
    for (int64_t i = 0; i < d_ * width_; ++i) {
      const int64_t row = head_ * d_ + i / width_;
      const int64_t e = i % width_;
      Allowance& target = e < dv_ ? final_s : final_z;
      const int64_t position = e < dv_ ? row * dv_ + e : row;
      const double relative = std::expm1(term + summing_error());
      const double underflow = tiny * (v_sizes_[e] + tokens_);
      const double feature_share = state_.sizes[i] > 0 ? state_.errors[i] / state_.sizes[i] : 0;
      const double typical = std::max(square(state_.value[i]), state_.squares[i]);
      target.budget[position] =
          relative * state_.sizes[i] + (1 + relative) * state_.errors[i] + underflow;
      target.sigma[position] =
          square(underflow / 16) + typical * (summing_variance() + rounding_variance(term) +
                                              rounding_variance(feature_share / 4));
      target.magnitude[position] = state_.sizes[i];
      range.note(Role::state, std::abs(state_.value[i]));
    }
  }

  const Problem& problem_;
  const ErrorModel& model_;
  int64_t head_;
  int64_t length_;
  int64_t d_;
  int64_t dv_;
  int64_t width_;
  FeatureModel feature_;
  double scale_;
  std::string normalize_;
  double epsilon_;
  Vector q_;
  Vector k_;
  Vector v_;
  StateSums state_;
  Vector v_sizes_;    // Σ |v| for each column
  Vector largest_b_;  // for each channel
  double tokens_ = 0;
};

double linear_work(const Problem& problem) {
  return count_of(problem, "q") * (3 * size_of(problem, "Dv") + kFunctionWork);
}

}  // namespace

ClosedForm linear_budget(const Problem& problem, const Precision& precision) {
  const ErrorModel model(problem, precision);
  const int64_t heads = problem.dim("B") * problem.dim("H");
  Allowances allowances;
  for (const TensorSpec& spec : problem.output_specs) {
    Allowance& allowance = allowances.outputs[spec.name] = allowance_for(spec);
    allowance.longest_sum = static_cast<double>(problem.dim("L") + problem.dim("D"));
  }
  Allowance& out = allowances.outputs.at("out");
  // All rows of a head read one state, and share its errors.
  out.independent_rows = static_cast<double>(heads * std::min(problem.dim("D"), problem.dim("Dv")));

  std::vector<RangeWatch> ranges(heads);
  std::vector<std::map<int64_t, OtherBranch>> branches(heads);
  parallel_for(heads, [&](int64_t i) {
    HeadBudget head(problem, model, i / problem.dim("H"), i % problem.dim("H"));
    head.run(allowances);
    ranges[i] = head.range;
    branches[i] = std::move(head.other_branches);
  });
  RangeWatch range;
  for (int64_t i = 0; i < heads; ++i) {
    range.merge(ranges[i]);
    out.other_branches.merge(branches[i]);
  }
  allowances.out_of_range = range.overflow(precision);
  return {std::move(allowances)};
}

Entry linear_entry() {
  return {
      .work = linear_work, .closed_form = linear_budget, .of_gradients = linear_gradient_budget};
}

}  // namespace attncheck::reference
