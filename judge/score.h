// One output against its allowance.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/contract.h"
#include "judge/part.h"
#include "reference/allowance.h"
#include "reports/report.h"

namespace attncheck {

// A budget above this share of the row's size would let a result of the wrong size through.
inline constexpr double kInformativeShare = 0.25;

// Both NaN, or equal. Zeros of either sign are equal.
inline bool same_value(double a, double b) {
  return a == b || (std::isnan(a) && std::isnan(b));
}

// |a − b| as a share of `budget`. NaN and Inf are compared by class, and give 0 or infinity.
double error_share(double a, double b, double budget);

// Squared errors over expected errors, of the elements that are graded.
struct SquareSum {
  double sum = 0;
  int64_t count = 0;

  double mean() const { return sum / static_cast<double>(count); }
  void add(const SquareSum& other) {
    sum += other.sum;
    count += other.count;
  }
};

struct ScoredOutput {
  OutputScore score;  // without its local grade
  std::vector<SquareSum> rows;
  std::vector<SquareSum> channels;
};

ScoredOutput score_output(const TensorSpec& spec, std::span<const double> got,
                          std::span<const double> expected, const reference::Allowance& allowance,
                          const Precision& precision, const std::optional<RowFilter>& filter = {});

// The largest gap between two results, as a share of the sum of their budgets.
struct Gap {
  double share = 0;
  double max_difference = 0;
  int64_t position = 0;
};

Gap gap_between(std::span<const double> a, std::span<const double> b,
                const reference::Allowance& of_a, const reference::Allowance& of_b);

}  // namespace attncheck
