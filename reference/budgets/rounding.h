// The arithmetic of rounding errors. Both the CPU and a GPU run it.
#pragma once

#include <algorithm>
#include <cmath>

#ifdef __CUDACC__
#define ATTNCHECK_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define ATTNCHECK_HOST_DEVICE inline
#endif

namespace attncheck::reference {

// "A few" roundings: a library exp, tanh or division, and the scaling around it.
inline constexpr double kFew = 4;

// The RMS of a rounding's relative error over its largest: 0.42 for a spread of values, and more
// for values just above a power of two.
inline constexpr double kRmsShare = 0.45;

// A Format without its name, which a GPU can hold.
struct PlainFormat {
  double unit;
  double tiny;
  double largest;
  bool truncates;
  bool flushes;
};

// The gaps between neighbouring values of a floating type.
struct ValueSteps {
  double at_one;
  double least;
  double most;
  double largest_value;

  ATTNCHECK_HOST_DEVICE double in_binade(double power_of_two) const {
    const double step = power_of_two * at_one;
    const double raised = step < least ? least : step;
    return most < raised ? most : raised;
  }
};

struct Spread {
  double error = 0;  // the largest
  double variance = 0;
};

struct Rounded {
  double value = 0;
  double error = 0;  // the largest. For a truth value, 1 if rounding may flip it
  double sigma = 0;  // the error to expect

  // Whether a score can be judged. One that is sure to be −∞ hides its key.
  bool is_bounded() const { return error < INFINITY && value < kLargestScore; }

  // Its products can be squared in f64.
  static constexpr double kLargestScore = 1e70;
};

// One element of an output, with its entries of an Allowance.
struct ElementAnswer {
  double value = 0;
  double budget = 0;
  double sigma = 0;  // a variance until add_own_rounding
  double magnitude = 0;
};

ATTNCHECK_HOST_DEVICE double square(double x) {
  return x * x;
}

ATTNCHECK_HOST_DEVICE double rounding_variance(double unit) {
  return square(kRmsShare * unit);
}

// The relative error that a sum picks up when its roundings all lean one way, as they do on
// constant data or when it truncates: half a unit per term, on partial sums of half the size.
ATTNCHECK_HOST_DEVICE double summation_drift(double terms, double unit) {
  return terms * unit / 4;
}

// Relative to the square of a typical partial sum.
ATTNCHECK_HOST_DEVICE double summation_variance(double terms, double unit) {
  return (terms / 2 + 1) * rounding_variance(unit) + square(summation_drift(terms, unit));
}

// Format::tiny has room for 16 of these, or for 2 where f16 is flushed.
template <class AnyFormat>
ATTNCHECK_HOST_DEVICE double one_underflow(const AnyFormat& format) {
  return format.tiny / (format.flushes ? 2 : 16);
}

// What underflow can add to the rounding of a value whose size is within `error` of `size`. A flush
// takes all of a small value and nothing of any other.
template <class AnyFormat>
ATTNCHECK_HOST_DEVICE double underflow_error(const AnyFormat& format, double size, double error) {
  if (!format.flushes) {
    return format.tiny;
  }
  return size - error < format.tiny ? std::min(size + error, format.tiny) : 0;
}

// The part of that to expect.
template <class AnyFormat>
ATTNCHECK_HOST_DEVICE double usual_underflow(const AnyFormat& format, double size) {
  return format.flushes && size > format.tiny ? 0 : std::min(size, one_underflow(format));
}

// A weight has one kind of underflow or the other.
ATTNCHECK_HOST_DEVICE double flush_threshold(const PlainFormat& format) {
  return format.flushes ? format.tiny : 0;
}

ATTNCHECK_HOST_DEVICE double gradual_underflow(const PlainFormat& format) {
  return format.flushes ? 0 : format.tiny;
}

// The expected value is itself stored in f64.
inline constexpr double kF64Unit = 0x1p-53;

// A budget, with the rounding of an output of that size and the oracle's own error.
ATTNCHECK_HOST_DEVICE double with_own_rounding(const PlainFormat& output, double size,
                                               double budget) {
  // The oracle obeys the same bound with a unit at least 2^11 times smaller, and this leaves as
  // much again for terms of second order.
  constexpr double kOracleShare = 0x1p-10;
  return budget * (1 + kOracleShare) + output.unit * (size + budget) + kF64Unit * size +
         output.tiny;
}

// Completes the answer for a finite value, whose neighbours in `output` are `step` apart. Returns
// the size that the output has to hold. It has no branches, so that a loop over it vectorizes.
ATTNCHECK_HOST_DEVICE double add_own_rounding(const PlainFormat& output, double step,
                                              ElementAnswer& answer) {
  // Below this, squares leave f64 and a variance means nothing.
  constexpr double kSmallestGraded = 1e-130;
  // The mean square of an error that is uniform over one step, or over half a step each way.
  const double per_squared_step = output.truncates ? 1.0 / 3 : 1.0 / 12;
  const double least_graded = output.tiny > kSmallestGraded ? output.tiny : kSmallestGraded;
  const double most_flushed = output.flushes ? one_underflow(output) : 0;
  const double size = std::abs(answer.value);
  const double budget = answer.budget;
  const double magnitude = answer.magnitude < size ? size : answer.magnitude;
  // As usual_underflow() has it.
  const double flushed = size > output.tiny ? 0 : std::min(size, most_flushed);
  const double own = square(step) * per_squared_step + square(kF64Unit * size) + square(flushed);
  const double sigma = std::sqrt(answer.sigma + own);
  const double if_sharp = budget < magnitude ? sigma : 0;
  answer.budget = with_own_rounding(output, size, budget);
  answer.sigma = magnitude > least_graded ? if_sharp : 0;
  answer.magnitude = magnitude;
  return size + (budget < magnitude ? budget : 0);
}

}  // namespace attncheck::reference
