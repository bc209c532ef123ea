// What the judge adds up over a result's elements. Both the CPU and a GPU run these.
#pragma once

#include <cmath>

#include "reference/allowance.h"
#include "reference/budgets/rounding.h"

namespace attncheck::reference {

// A budget above this share of the row's size would let a result of the wrong size through.
inline constexpr double kInformativeShare = 0.25;

// Both NaN, or equal. Zeros of either sign are equal.
ATTNCHECK_HOST_DEVICE bool same_value(double a, double b) {
  return a == b || (std::isnan(a) && std::isnan(b));
}

// |a − b| as a share of `budget`. NaN and Inf are compared by class, and give 0 or infinity.
ATTNCHECK_HOST_DEVICE double error_share(double a, double b, double budget) {
  if (same_value(a, b) || std::isnan(budget)) {
    return 0;
  }
  if (std::isnan(a) || !std::isfinite(b)) {
    return INFINITY;
  }
  return budget == kAnyNumber ? 0 : std::abs(a - b) / budget;
}

// Sums over one row, of errors and of their slopes by some number, in units of the expected error.
struct RowFit {
  double along = 0;
  double slopes = 0;
  double errors = 0;
  double count = 0;

  ATTNCHECK_HOST_DEVICE void add(double error, double slope) {
    merge({error * slope, slope * slope, error * error, 1});
  }

  ATTNCHECK_HOST_DEVICE void merge(const RowFit& other) {
    along += other.along;
    slopes += other.slopes;
    errors += other.errors;
    count += other.count;
  }
};

// Sums over one channel's graded elements, with the right value as the slope.
struct ChannelSums {
  RowFit fit;
  // For the means, which are weighted by 1/σ².
  double weights = 0;
  double values = 0;
  double errors = 0;

  ATTNCHECK_HOST_DEVICE void add(double got, double expected, double sigma) {
    const double error = got - expected;
    if (sigma > 0 && std::isfinite(error)) {
      const double per_sigma = 1 / sigma;
      fit.add(error * per_sigma, expected * per_sigma);
      weights += square(per_sigma);
      values += expected * per_sigma * per_sigma;
      errors += error * per_sigma * per_sigma;
    }
  }

  ATTNCHECK_HOST_DEVICE void merge(const ChannelSums& other) {
    fit.merge(other.fit);
    weights += other.weights;
    values += other.values;
    errors += other.errors;
  }
};

}  // namespace attncheck::reference
