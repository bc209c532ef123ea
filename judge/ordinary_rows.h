// Most rows of a result set no record and hold nothing special. These score them a vector at a
// time.
#pragma once

#include <cstdint>

#include "judge/score.h"

namespace attncheck {

struct RowUnderTest {
  const double* got;
  const double* expected;
  const double* budgets;
  const double* sigmas;
  int64_t width;
};

struct OrdinaryLimits {
  double share;  // of the budget
  double error;
  double relative_error;
  double budget;
};

// Whether every element is finite and within all of the limits.
bool is_ordinary(const RowUnderTest& row, const OrdinaryLimits& limits);

// Adds each element to its channel, and returns the row's sum.
SquareSum grade_ordinary(const RowUnderTest& row, SquareSum* channels);

// How far the elements lie beyond their rounded answers, away from 0, in expected errors.
double lean_of_ordinary(const RowUnderTest& row, DType dtype);

}  // namespace attncheck
