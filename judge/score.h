// One output against its allowance.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/contract.h"
#include "judge/part.h"
#include "reference/allowance.h"
#include "reference/error_sums.h"
#include "reports/report.h"

namespace attncheck {

using reference::error_share;
using reference::kInformativeShare;
using reference::same_value;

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

// Past this many distinct rows, neither the grade's limit nor the bias's falls any further.
inline constexpr size_t kRowsThatCount = 400;

// A bias points to truncation only where the output's own rounding is the one thing that can lean.
bool bias_is_telling(const TensorSpec& spec, const reference::Allowance& allowance,
                     const Precision& precision);

// The grade and, with the sum of the leans, the bias. `rows` is how many are independent.
void set_grades(OutputScore& score, const SquareSum& graded, std::optional<double> lean,
                double rows);

// The largest gap between two results, as a share of the sum of their budgets.
struct Gap {
  double share = 0;
  double max_difference = 0;
  int64_t position = 0;
};

Gap gap_between(std::span<const double> a, std::span<const double> b,
                const reference::Allowance& of_a, const reference::Allowance& of_b);

}  // namespace attncheck
