// The grades of rows, tiles, heads, batch items and channels. docs/budgets.md derives the limits.
#pragma once

#include <optional>
#include <vector>

#include "judge/places.h"
#include "judge/score.h"
#include "reference/expectation.h"

namespace attncheck {

// How far the errors of an output's rows are independent, and how well their sizes are known.
struct Independence {
  double rows = INFINITY;           // at most, in the whole output
  double rows_per_head = INFINITY;  // at most, among those that read the same keys and values
  double head_copies = 1;           // how many heads may have the same errors
  bool rough_sigma = false;         // expected errors are sampled, or stand for rare large ones
  std::vector<bool> repeated_rows;  // may round as an earlier row does. Empty for none.
};

Independence independence_of(reference::Expectation& expectation, const TensorSpec& output,
                             const Contract& contract);

// `head_sizes` are the sums of the right values' sizes, for each matrix of the last two axes.
Independence independence_of(const TensorSpec& output, const Precision& precision,
                             double independent_rows, const std::vector<double>& head_sizes,
                             bool sampled);

// The limit for each of `groups` groups of that many independent rows.
double local_grade_limit(double rows, double groups);

struct GradedGroup {
  LocalGrade grade;
  Place place;
};

// The group whose grade is the largest share of its limit, if anything is graded.
std::optional<GradedGroup> worst_local_grade(const Problem& problem, const TensorSpec& output,
                                             const ScoredOutput& scored,
                                             const Independence& independence);

}  // namespace attncheck
