// The assumptions about rounding that all budgets share. docs/budgets.md gives the reasoning.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "core/contract.h"
#include "core/problem.h"
#include "reference/allowance.h"
#include "reference/budgets/rounding.h"

namespace attncheck::reference {

inline PlainFormat plain_format(const Format& format) {
  return {format.unit, format.tiny, format.largest, format.truncates, format.flushes};
}

inline ValueSteps steps_of(DType dtype) {
  return {ulp_of(dtype, 1), ulp_of(dtype, 0), ulp_of(dtype, INFINITY), format_of(dtype).largest};
}

std::optional<std::string> overflow_message(const char* what, double size, const Format& format);

// The unit roundoffs of a contract, as the closed forms use them.
class ErrorModel {
 public:
  ErrorModel(const Problem& problem, const Precision& precision);

  const Format& format(Role role) const { return precision_[role]; }

  Format output() const { return precision_.of_output(problem_.storage); }

  // 0 where the role is no coarser than plain arithmetic, which `a` covers.
  double unit(Role role) const;

  // The rounding of a stored input on its way into a matrix product, as in TF32.
  double narrowing(std::string_view input) const;

  const double u;  // of the accumulator
  const double a;  // the same doubled, since tensor cores truncate

 private:
  const Problem& problem_;
  const Precision& precision_;
};

// The largest size that each role had to hold.
class RangeWatch {
 public:
  // Sizes that are not finite come from inputs that were not, and are no overflow.
  void note(Role role, double size) {
    double& largest = largest_[static_cast<size_t>(role)];
    largest = size > largest && size < INFINITY ? size : largest;
  }
  void merge(const RangeWatch& other);
  std::optional<std::string> overflow(const Precision& precision) const;

 private:
  std::array<double, kRoleCount> largest_ = {};
};

Allowance allowance_for(const TensorSpec& output);

// `values` are those of the same output.
inline void store_answer(const ElementAnswer& answer, int64_t position, double* values,
                         Allowance& allowance) {
  values[position] = answer.value;
  allowance.budget[position] = answer.budget;
  allowance.sigma[position] = answer.sigma;
  allowance.magnitude[position] = answer.magnitude;
}

// Completes closed-form budgets, which hold a variance in `sigma` so far, with the rounding of the
// outputs themselves and the oracle's own error.
void add_output_rounding(const Problem& problem, const Precision& precision,
                         const TensorMap& expected, Allowances& allowances);

}  // namespace attncheck::reference
