#include "golden/answers.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.h"
#include "reference/expectation.h"
#include "reference/table.h"

namespace attncheck::golden {
namespace {

// Multiply-adds: about a quarter of a minute in 50 digits.
constexpr double kMostWork = 1e8;

// Budgets are worked out in f64 with the C library's functions, whose last bits vary between
// platforms. Keeping 8 bits hides that, and widens a budget by about 1% at most.
double portable(double budget) {
  constexpr int kBits = 8;
  // Budgets gather at powers of two, so the steps must lie elsewhere.
  constexpr double kOffset = std::numbers::inv_pi;
  if (budget == 0) {
    return 0;
  }
  int exponent = 0;
  const double digits = std::ldexp(std::frexp(budget, &exponent), kBits);
  return std::ldexp(std::floor(digits + kOffset) + 1, exponent - kBits);
}

// Nothing if some element could be anything.
std::optional<std::vector<double>> stored_budgets(const std::vector<double>& expected,
                                                  const reference::Allowance& allowance) {
  std::vector<double> budgets = allowance.budget;
  // Within rounding of a guard's threshold either branch is right, so one interval covers both.
  for (const auto& [i, other] : allowance.other_branches) {
    budgets[i] = std::max(budgets[i], std::abs(other.value - expected[i]) + other.budget);
  }
  for (size_t i = 0; i < budgets.size(); ++i) {
    if (std::isfinite(expected[i]) && !std::isfinite(budgets[i])) {
      return std::nullopt;
    }
    budgets[i] = std::isfinite(expected[i]) ? portable(budgets[i]) : 0;
  }
  return budgets;
}

// As in the gate: most budgets must be under a quarter of the size of the answer.
bool is_informative(const std::vector<double>& budgets, const std::vector<double>& sizes) {
  double largest = 0;
  for (const double size : sizes) {
    largest = std::isfinite(size) ? std::max(largest, size) : largest;
  }
  const auto is_wide = [&](double budget) { return budget > largest / 4; };
  return largest == 0 || 2 * std::ranges::count_if(budgets, is_wide) <= std::ssize(budgets);
}

}  // namespace

void require_affordable(const Problem& problem) {
  if (reference::entry_for(problem.variant->name).work(problem) > kMostWork) {
    refuse("{} is past the limit of {:g} multiply-adds for a vector", problem.describe_dims(),
           kMostWork);
  }
}

Params params_to_store(const Problem& problem) {
  Params stored = problem.params;
  for (const ParamSpec& spec : problem.variant->params) {
    if (spec.on_request && !problem.given.has(spec.name)) {
      stored = stored.without(spec.name);
    }
  }
  return stored;
}

Case with_answers(const Problem& problem, const Contract& contract) {
  reference::Expectation expectation(problem, /*digits50_work=*/INFINITY);
  const reference::Allowances& allowances = expectation.allowances(contract);
  if (allowances.out_of_range) {
    refuse("under {}, {}", contract.name(), *allowances.out_of_range);
  }
  Case vector = problem.to_case();
  vector.params = params_to_store(problem);
  bool checks_a_gradient = false;
  for (const TensorSpec& spec : problem.output_specs) {
    std::vector<double> expected = expectation.outputs().at(spec.name).values();
    for (double& value : expected) {
      // A NaN's sign and payload depend on the platform.
      value = std::isnan(value) ? NAN : value;
    }
    const reference::Allowance& allowance = allowances.outputs.at(spec.name);
    const auto budgets = stored_budgets(expected, allowance);
    const bool informative = budgets && is_informative(*budgets, allowance.magnitude);
    checks_a_gradient = checks_a_gradient || (informative && is_gradient(spec.name));
    if (spec.name == "out" && !informative) {
      refuse("rounding alone could give an error of the size of the answer");
    }
    if (!budgets) {
      continue;
    }
    vector.expected[spec.name] = Tensor::from_values(DType::f64, spec.shape, expected);
    vector.budgets[spec.name] = Tensor::from_values(DType::f64, spec.shape, *budgets);
  }
  if (problem.has_gradients() && !checks_a_gradient) {
    refuse("rounding alone could give an error of the size of each gradient");
  }
  return vector;
}

}  // namespace attncheck::golden
