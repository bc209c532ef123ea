#include "reference/budgets/error_model.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/stored/stored.h"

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
  const double f64_unit = format_of(DType::f64).unit;
  for (const TensorSpec& spec : problem.output_specs) {
    if (!allowances.outputs.contains(spec.name)) {
      continue;
    }
    const Format format = precision.of_output(spec.dtype);
    // The expected value is itself stored in f64.
    const auto rounded = [&](double size, double budget) {
      return budget * (1 + kOracleShare) + format.unit * (size + budget) + f64_unit * size +
             format.tiny;
    };
    Allowance& allowance = allowances.outputs.at(spec.name);
    allowance.may_lean = allowance.may_lean || format.truncates || format.flushes;
    // The mean square of an error that is uniform over one step, or over half a step each way.
    const double per_squared_step = format.truncates ? 1.0 / 3 : 1.0 / 12;
    const auto* values = reinterpret_cast<const double*>(expected.at(spec.name).data());
    double largest = 0;
    for (size_t i = 0; i < allowance.budget.size(); ++i) {
      if (!std::isfinite(values[i])) {
        continue;
      }
      const double size = std::abs(values[i]);
      const double budget = allowance.budget[i];
      double& magnitude = allowance.magnitude[i];
      magnitude = std::max(magnitude, size);
      largest = std::max(largest, size + (budget < magnitude ? budget : 0));
      allowance.budget[i] = rounded(size, budget);
      const bool graded = magnitude > std::max(kSmallestGraded, format.tiny) && budget < magnitude;
      const double own_variance = square(ulp_of(spec.dtype, size)) * per_squared_step +
                                  square(f64_unit * size) +
                                  (format.flushes ? square(usual_underflow(format, size)) : 0);
      allowance.sigma[i] = graded ? std::sqrt(allowance.sigma[i] + own_variance) : 0;
    }
    for (auto& [position, other] : allowance.other_branches) {
      other.budget = rounded(std::abs(other.value), other.budget);
    }
    if (!allowances.out_of_range) {
      allowances.out_of_range = overflow_message(spec.name.c_str(), largest, format);
    }
  }
}

}  // namespace attncheck::reference
