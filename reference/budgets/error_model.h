// The assumptions about rounding that all budgets share. docs/passing.md gives the reasoning.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "core/contract.h"
#include "core/problem.h"
#include "reference/allowance.h"

namespace attncheck::reference {

// "A few" roundings: a library exp, tanh or division, and the scaling around it.
inline constexpr double kFew = 4;

// The RMS of a rounding's relative error over its largest: 0.42 for a spread of values, and more
// for values just above a power of two.
inline constexpr double kRmsShare = 0.45;

inline double square(double x) {
  return x * x;
}

inline double rounding_variance(double unit) {
  return square(kRmsShare * unit);
}

// The relative error that a sum picks up when its roundings all lean one way, as they do on
// constant data or when it truncates: half a unit per term, on partial sums of half the size.
inline double summation_drift(double terms, double unit) {
  return terms * unit / 4;
}

// Relative to the square of a typical partial sum.
inline double summation_variance(double terms, double unit) {
  return (terms / 2 + 1) * rounding_variance(unit) + square(summation_drift(terms, unit));
}

// Format::tiny has room for 16 of these, or for 2 where f16 is flushed.
inline double one_underflow(const Format& format) {
  return format.tiny / (format.flushes ? 2 : 16);
}

// What underflow can add to the rounding of a value whose size is within `error` of `size`. A flush
// takes all of a small value and nothing of any other.
inline double underflow_error(const Format& format, double size, double error) {
  if (!format.flushes) {
    return format.tiny;
  }
  return size - error < format.tiny ? std::min(size + error, format.tiny) : 0;
}

// The part of that to expect.
inline double usual_underflow(const Format& format, double size) {
  return format.flushes && size > format.tiny ? 0 : std::min(size, one_underflow(format));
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

// Completes closed-form budgets, which hold a variance in `sigma` so far, with the rounding of the
// outputs themselves and the oracle's own error.
void add_output_rounding(const Problem& problem, const Precision& precision,
                         const TensorMap& expected, Allowances& allowances);

}  // namespace attncheck::reference
