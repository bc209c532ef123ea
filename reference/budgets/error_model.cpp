#include "reference/budgets/error_model.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <span>

#include "core/stored/stored.h"
#include "core/vector_loops.h"

namespace attncheck::reference {
namespace {

// The oracle obeys the same bound with a unit at least 2^11 times smaller, and this leaves as much
// again for terms of second order.
constexpr double kOracleShare = 0x1p-10;

// Outside this range, squares leave f64 and a variance means nothing.
constexpr double kSmallestGraded = 1e-130;

// In the order of Role.
constexpr const char* kRoleValues[kRoleCount] = {
    "an operand", "the scaled query", "a summand",      "a score",          "a sum", "the state",
    "tanh",       "an intermediate",  "an exponential", "the sum of values"};

// That of the narrowest format that holds the input's values as they are.
double unit_of_input(const Problem& problem, std::string_view input) {
  const DType dtype = problem.input(input).dtype();
  if (dtype != DType::f64 || problem.storage == DType::f64 || has_scales(problem, input)) {
    return format_of(dtype).unit;
  }
  // Codes of one byte all fit in bf16.
  const DType stored = problem.stored_type(input);
  return format_of(is_float(stored) ? stored : DType::bf16).unit;
}

// What storing an output adds to its error.
class OutputRounding {
 public:
  OutputRounding(DType dtype, const Format& format)
      : unit_(format.unit),
        tiny_(format.tiny),
        step_at_one_(ulp_of(dtype, 1)),
        least_step_(ulp_of(dtype, 0)),
        largest_step_(ulp_of(dtype, INFINITY)),
        per_squared_step_(format.truncates ? 1.0 / 3 : 1.0 / 12),
        most_flushed_(format.flushes ? one_underflow(format) : 0) {}

  double budget_at(double size, double budget) const {
    return budget * (1 + kOracleShare) + unit_ * (size + budget) + f64_unit_ * size + tiny_;
  }

  // Completes the elements whose value is finite. Returns the largest size that one may reach.
  double complete(std::span<const double> values, double* __restrict budgets,
                  double* __restrict sigmas, double* __restrict magnitudes) const {
    const double least_graded = std::max(kSmallestGraded, tiny_);
    int64_t largest = 0;  // as bits, which lets the loop vectorize
    for (size_t i = 0; i < values.size(); ++i) {
      const double size = std::abs(values[i]);
      const double budget = budgets[i];
      const double variance = sigmas[i];
      const double given = magnitudes[i];
      const double magnitude = given < size ? size : given;
      const double sigma = std::sqrt(variance + variance_at(size));
      const double if_sharp = budget < magnitude ? sigma : 0;
      const double reach = size + (budget < magnitude ? budget : 0);
      const bool is_finite = size < INFINITY;
      budgets[i] = is_finite ? budget_at(size, budget) : budget;
      sigmas[i] = !is_finite ? variance : magnitude > least_graded ? if_sharp : 0;
      magnitudes[i] = is_finite ? magnitude : given;
      largest = std::max(largest, std::bit_cast<int64_t>(reach) & -int64_t{is_finite});
    }
    return std::bit_cast<double>(largest);
  }

 private:
  double variance_at(double size) const {
    const double step =
        std::min(std::max(binade_of(size) * step_at_one_, least_step_), largest_step_);
    // As usual_underflow() has it.
    const double flushed = size > tiny_ ? 0 : std::min(size, most_flushed_);
    return square(step) * per_squared_step_ + square(f64_unit_ * size) + square(flushed);
  }

  // The expected value is itself stored in f64.
  double f64_unit_ = format_of(DType::f64).unit;
  double unit_;
  double tiny_;
  double step_at_one_;
  double least_step_;
  double largest_step_;
  // The mean square of an error that is uniform over one step, or over half a step each way.
  double per_squared_step_;
  double most_flushed_;
};

}  // namespace

std::optional<std::string> overflow_message(const char* what, double size, const Format& format) {
  if (size <= format.largest) {
    return std::nullopt;
  }
  return fmt::format("{} reaches {:.3g}, which overflows {}", what, size, format.name);
}

ErrorModel::ErrorModel(const Problem& problem, const Precision& precision)
    : u(precision[Role::accumulator].unit), a(2 * u), problem_(problem), precision_(precision) {}

double ErrorModel::unit(Role role) const {
  return format(role).unit > u ? format(role).unit : 0;
}

double ErrorModel::narrowing(std::string_view input) const {
  const double operand = format(Role::operand).unit;
  return operand > unit_of_input(problem_, input) ? operand : 0;
}

void RangeWatch::merge(const RangeWatch& other) {
  for (size_t role = 0; role < kRoleCount; ++role) {
    note(static_cast<Role>(role), other.largest_[role]);
  }
}

std::optional<std::string> RangeWatch::overflow(const Precision& precision) const {
  for (size_t role = 0; role < kRoleCount; ++role) {
    if (auto message =
            overflow_message(kRoleValues[role], largest_[role], precision.formats[role])) {
      return message;
    }
  }
  return std::nullopt;
}

Allowance allowance_for(const TensorSpec& output) {
  const auto zeros = [&] { return std::vector<double>(element_count(output.shape)); };
  return {zeros(), zeros(), zeros()};
}

void add_output_rounding(const Problem& problem, const Precision& precision,
                         const TensorMap& expected, Allowances& allowances) {
  for (const TensorSpec& spec : problem.output_specs) {
    if (!allowances.outputs.contains(spec.name)) {
      continue;
    }
    const Format format = precision.of_output(spec.dtype);
    const OutputRounding rounding(spec.dtype, format);
    Allowance& allowance = allowances.outputs.at(spec.name);
    allowance.may_lean = allowance.may_lean || format.truncates || format.flushes;
    const std::span values(reinterpret_cast<const double*>(expected.at(spec.name).data()),
                           allowance.budget.size());
    const double largest = vectorized([&, rounding] {
      return rounding.complete(values, allowance.budget.data(), allowance.sigma.data(),
                               allowance.magnitude.data());
    });
    for (auto& [position, other] : allowance.other_branches) {
      other.budget = rounding.budget_at(std::abs(other.value), other.budget);
    }
    if (!allowances.out_of_range) {
      allowances.out_of_range = overflow_message(spec.name.c_str(), largest, format);
    }
  }
}

}  // namespace attncheck::reference
