// Finding the part of an output that is wrong, when the rest is right.
#pragma once

#include <vector>

#include "properties/diagnosis/errors.h"

namespace attncheck {

// Correct kernels grade up to this.
inline constexpr double kCleanGrade = 1.3;

// What the judge knows, beside the errors of single elements.
struct Clues {
  bool graded = false;
  // Groups that failed by their grade or their scale.
  std::vector<Place> groups;
};

// The smallest place inside `whole` outside which the errors are those of rounding.
Place locate_errors(const Errors& errors, const Place& whole, const Clues& clues);

}  // namespace attncheck
