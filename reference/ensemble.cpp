#include "reference/ensemble.h"

#include <algorithm>
#include <cmath>

#include "core/hash.h"
#include "core/parallel.h"
#include "reference/budgets/error_model.h"
#include "reference/evaluate.h"
#include "reference/gradients/differentiate.h"
#include "reference/perturber.h"

namespace attncheck::reference {
namespace {

// A row whose error has one source gets one sample per member. With 12, Student's t passes 10 once
// in 3 million rows. Narrow rows are such rows more often, and cheap.
constexpr int kMembers = 12;
constexpr int kMembersForNarrowRows = 32;
constexpr int64_t kNarrowRow = 8;
constexpr double kSigmas = 10;

// A crossing of a kink is continuous, so only one that goes well past it matters. The
// gradient jumps there, as at a guard.
constexpr double kKinkSigmas = 5;

// Noise must stand clear of f64's own rounding. Finer formats are simulated at this unit and the
// deviations scaled back, which is exact to first order.
constexpr double kFinestUnit = 0x1p-40;

using Values = std::map<std::string, std::vector<double>>;

struct Run {
  Values outputs;
  Branches branches;
  std::optional<std::string> overflow;
};

Format simulated(Format format) {
  format.unit = std::max(format.unit, kFinestUnit);
  return format;
}

// One rounding that errs as much as a narrow accumulator does over a whole row of keys.
Format over_all_keys(Format values, const Problem& problem) {
  double keys = 0;
  for (const char* dim : {"P+L", "T"}) {
    keys += problem.dims.contains(dim) ? static_cast<double>(problem.dim(dim)) : 0;
  }
  // The noise is uniform, and relative to the power of two below a value.
  constexpr double kUnitsPerSigma = 1 / kRmsShare;
  values.unit = std::min(kUnitsPerSigma * std::sqrt(summation_variance(keys, values.unit)), 0.5);
  return values;
}

// The gradients if the problem has them, and else its outputs.
std::vector<TensorSpec> judged_specs(const Problem& problem) {
  std::vector<TensorSpec> specs = problem.output_specs;
  std::erase_if(specs, [&](const TensorSpec& spec) {
    return is_gradient(spec.name) != problem.has_gradients();
  });
  return specs;
}

Run run_formula(const Problem& problem, Perturber perturber, size_t form = 0) {
  const TensorMap outputs = problem.has_gradients() ? differentiate_f64(problem, &perturber, form)
                                                    : evaluate_f64(problem, &perturber);
  Run run;
  for (const TensorSpec& spec : judged_specs(problem)) {
    std::vector<double>& values = run.outputs[spec.name] = outputs.at(spec.name).values();
    if (perturber.rounds()) {
      perturber.round(simulated(perturber.precision().of_output(spec.dtype)), values);
    }
  }
  run.branches = perturber.branches();
  run.overflow = perturber.overflow();
  return run;
}

void add_squared_deviations(const std::vector<double>& values, const std::vector<double>& exact,
                            std::vector<double>& sums) {
  sums.resize(exact.size());
  for (size_t i = 0; i < exact.size(); ++i) {
    sums[i] += square(values[i] - exact[i]);
  }
}

class Ensemble {
 public:
  Ensemble(const Problem& problem, const Precision& precision)
      : problem_(problem), precision_(precision), exact_(run_formula(problem, Perturber(nullptr))) {
    if (precision[Role::values].unit > precision[Role::accumulator].unit) {
      Format& values = precision_.formats[static_cast<size_t>(Role::values)];
      values = over_all_keys(values, problem);
    }
    double coarsest = format_of(problem.storage).unit;
    for (Format& format : precision_.formats) {
      coarsest = std::max(coarsest, format.unit);
      format = simulated(format);
    }
    scale_back_ = std::min(1.0, coarsest / kFinestUnit);
    fragility_.exact = exact_.branches;
    fragility_.fragile.resize(exact_.branches.margins.size());
  }

  Allowances run() {
    sample();
    if (mark_fragile(Branches::Kind::kink, problem_.has_gradients() ? kSigmas : kKinkSigmas)) {
      sample();
    }
    Allowances allowances;
    for (const TensorSpec& spec : judged_specs(problem_)) {
      allowances.outputs[spec.name] = allowance_of(spec);
    }
    for (const Run& member : members_) {
      allowances.out_of_range = member.overflow ? member.overflow : allowances.out_of_range;
    }
    if (mark_fragile(Branches::Kind::guard, kSigmas)) {
      release_what_depends_on_fragile_guards(allowances);
    }
    release_gradients_if_nan_is_read(allowances);
    return allowances;
  }

 private:
  void sample() {
    const bool narrow = problem_.output_specs[0].shape.back() < kNarrowRow;
    members_.assign(narrow ? kMembersForNarrowRows : kMembers, {});
    const size_t forms = problem_.has_gradients() ? count_forms(problem_) : 1;
    parallel_for(std::ssize(members_), [&](int64_t i) {
      const auto run = [&](size_t form) {
        const bool recomputes = i % 2 == 1;
        return run_formula(problem_, {precision_, mix(form, i), &fragility_, recomputes}, form);
      };
      members_[i] = run(0);
      for (size_t form = 1; form < forms; ++form) {
        add_errors(run(form), members_[i]);
      }
    });
  }

  // So that a member is as noisy as the noisiest form. Another form may read a NaN that the
  // formula does not.
  void add_errors(const Run& other, Run& member) const {
    for (auto& [name, values] : member.outputs) {
      const std::vector<double>& exact = exact_.outputs.at(name);
      const std::vector<double>& others = other.outputs.at(name);
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] += std::isnan(others[i]) ? 0 : others[i] - exact[i];
      }
    }
    member.overflow = member.overflow ? member.overflow : other.overflow;
  }

  double rms(double sum_of_squares) const {
    return scale_back_ * std::sqrt(sum_of_squares / static_cast<double>(members_.size()));
  }

  bool mark_fragile(Branches::Kind kind, double sigmas) {
    const Branches& exact = exact_.branches;
    std::vector<double> squares;
    for (const Run& member : members_) {
      add_squared_deviations(member.branches.margins, exact.margins, squares);
    }
    bool any = false;
    for (size_t i = 0; i < squares.size(); ++i) {
      if (exact.kinds[i] == kind && std::abs(exact.margins[i]) < sigmas * rms(squares[i])) {
        fragility_.fragile[i] = any = true;
      }
    }
    return any;
  }

  Allowance allowance_of(const TensorSpec& spec) const {
    const std::vector<double>& exact = exact_.outputs.at(spec.name);
    std::vector<double> squares;
    for (const Run& member : members_) {
      add_squared_deviations(member.outputs.at(spec.name), exact, squares);
    }
    const Format format = precision_.of_output(spec.dtype);
    Allowance allowance = allowance_for(spec);
    allowance.may_lean = format.truncates || format.flushes ||
                         precision_[Role::values].unit > precision_[Role::accumulator].unit;
    const size_t width = spec.row_width();
    for (size_t row = 0; row < exact.size(); row += width) {
      double row_squares = 0;
      double row_size = 0;
      for (size_t i = row; i < row + width; ++i) {
        row_squares += std::isfinite(squares[i]) ? squares[i] / static_cast<double>(width) : 0;
        row_size += std::isfinite(exact[i]) ? square(exact[i]) / static_cast<double>(width) : 0;
      }
      for (size_t i = row; i < row + width; ++i) {
        if (!std::isfinite(exact[i])) {
          continue;
        }
        const double sigma =
            std::isfinite(squares[i]) ? rms(std::max(squares[i], row_squares)) : INFINITY;
        allowance.budget[i] = kSigmas * sigma + format.unit * std::abs(exact[i]) + format.tiny;
        allowance.magnitude[i] = std::max(std::abs(exact[i]), std::sqrt(row_size));
        allowance.sigma[i] = allowance.budget[i] < allowance.magnitude[i] ? sigma : 0;
      }
    }
    allowance.independent_rows = independent_rows(spec.name, allowance.sigma);
    for (const auto& [name, size] : problem_.dims) {
      allowance.longest_sum = std::max(allowance.longest_sum, static_cast<double>(size));
    }
    return allowance;
  }

  // The mean square of N independent standard errors has variance 2/N, so the spread of the
  // members' own grades shows how many independent errors the output has.
  double independent_rows(const std::string& output, const std::vector<double>& sigma) const {
    const std::vector<double>& exact = exact_.outputs.at(output);
    double sum = 0;
    double sum_of_squares = 0;
    for (const Run& member : members_) {
      const std::vector<double>& values = member.outputs.at(output);
      double grade = 0;
      for (size_t i = 0; i < exact.size(); ++i) {
        grade += sigma[i] > 0 ? square((values[i] - exact[i]) / sigma[i]) : 0;
      }
      sum += grade;
      sum_of_squares += square(grade);
    }
    const double relative_variance =
        sum_of_squares * static_cast<double>(members_.size()) / square(sum) - 1;
    return relative_variance > 0 ? std::max(1.0, 2 / relative_variance) : INFINITY;
  }

  void release_what_depends_on_fragile_guards(Allowances& allowances) const {
    const Run poisoned = run_formula(problem_, Perturber(&fragility_));
    for (auto& [name, allowance] : allowances.outputs) {
      const std::vector<double>& values = poisoned.outputs.at(name);
      for (size_t i = 0; i < values.size(); ++i) {
        // No gradient passes a guard that is shut, so NaN would not show where one could.
        if (std::isnan(values[i]) || is_gradient(name)) {
          allowance.budget[i] = kAnyNumber;
          allowance.sigma[i] = 0;
        }
      }
    }
  }

  // How far it spreads backward depends on a kernel's tiles.
  void release_gradients_if_nan_is_read(Allowances& allowances) const {
    const auto is_spoilt = [](const auto& output) {
      return !std::ranges::all_of(output.second, [](double x) { return std::isfinite(x); });
    };
    if (problem_.has_gradients() && std::ranges::any_of(exact_.outputs, is_spoilt)) {
      for (auto& [name, allowance] : allowances.outputs) {
        std::ranges::fill(allowance.budget, kUnjudged);
        std::ranges::fill(allowance.sigma, 0);
      }
    }
  }

  const Problem& problem_;
  Precision precision_;
  Run exact_;
  double scale_back_ = 1;
  Fragility fragility_;
  std::vector<Run> members_;
};

}  // namespace

Allowances ensemble_budget(const Problem& problem, const Precision& precision) {
  return Ensemble(problem, precision).run();
}

}  // namespace attncheck::reference
