#include "reference/budgets/error_model.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "core/memory.h"
#include "core/parallel.h"
#include "core/stored/stored.h"
#include "core/vector_loops.h"

namespace attncheck::reference {
namespace {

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

// Completes the elements whose value is finite. Returns the largest size that one may reach.
double add_own_roundings(const PlainFormat output, const ValueSteps steps,
                         std::span<const double> values, double* __restrict budgets,
                         double* __restrict sigmas, double* __restrict magnitudes) {
  int64_t largest = 0;  // as bits, which lets the loop vectorize
  for (size_t i = 0; i < values.size(); ++i) {
    const ElementAnswer given{values[i], budgets[i], sigmas[i], magnitudes[i]};
    ElementAnswer answer = given;
    const double reach = add_own_rounding(output, steps.in_binade(binade_of(given.value)), answer);
    const bool is_finite = std::abs(given.value) < INFINITY;
    budgets[i] = is_finite ? answer.budget : given.budget;
    sigmas[i] = is_finite ? answer.sigma : given.sigma;
    magnitudes[i] = is_finite ? answer.magnitude : given.magnitude;
    largest = std::max(largest, std::bit_cast<int64_t>(reach) & -int64_t{is_finite});
  }
  return std::bit_cast<double>(largest);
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
  Allowance allowance;
  const auto size = static_cast<size_t>(element_count(output.shape));
  const auto clear = [&](int64_t which) {
    auto& values = *std::array{&allowance.budget, &allowance.sigma, &allowance.magnitude}[which];
    values.reserve(size);
    prefer_huge_pages(values.data(), size * sizeof(double));
    values.resize(size);
  };
  // A smaller one is clear before another thread wakes.
  constexpr size_t kLarge = 1 << 18;
  if (size >= kLarge) {
    parallel_for(3, clear);
  } else {
    std::ranges::for_each(std::array{0, 1, 2}, clear);
  }
  return allowance;
}

void add_output_rounding(const Problem& problem, const Precision& precision,
                         const TensorMap& expected, Allowances& allowances) {
  for (const TensorSpec& spec : problem.output_specs) {
    if (!allowances.outputs.contains(spec.name)) {
      continue;
    }
    const Format format = precision.of_output(spec.dtype);
    const PlainFormat output = plain_format(format);
    const ValueSteps steps = steps_of(spec.dtype);
    Allowance& allowance = allowances.outputs.at(spec.name);
    allowance.may_lean = allowance.may_lean || format.truncates || format.flushes;
    const std::span values(reinterpret_cast<const double*>(expected.at(spec.name).data()),
                           allowance.budget.size());
    // Long enough to be worth a thread.
    constexpr size_t kRun = size_t{1} << 16;
    std::vector<double> reaches(values.size() / kRun + 1);
    parallel_for(std::ssize(reaches), [&](int64_t i) {
      const size_t first = i * kRun;
      const std::span run = values.subspan(first, std::min(kRun, values.size() - first));
      reaches[i] = vectorized([&] {
        return add_own_roundings(output, steps, run, allowance.budget.data() + first,
                                 allowance.sigma.data() + first,
                                 allowance.magnitude.data() + first);
      });
    });
    const double largest = std::ranges::max(reaches);
    for (auto& [position, other] : allowance.other_branches) {
      other.budget = with_own_rounding(output, std::abs(other.value), other.budget);
    }
    if (!allowances.out_of_range) {
      allowances.out_of_range = overflow_message(spec.name.c_str(), largest, format);
    }
  }
}

}  // namespace attncheck::reference
