// What the device reports of a result's errors, in place of the elements.
#pragma once

#include <cmath>
#include <cstdint>

#include "reference/error_sums.h"

namespace attncheck::reference::gpu {

inline constexpr int kShareEdgeCount = 11;

// The ends of a histogram's bins of error over budget.
struct ShareEdges {
  double at[kShareEdgeCount];
};

// NaN counts as larger than any number, so that it never vanishes in a maximum.
ATTNCHECK_HOST_DEVICE double larger_or_nan(double a, double b) {
  return std::isnan(a) || b <= a ? a : b;
}

struct RowTally {
  double squares = 0;  // of errors over expected errors
  int64_t graded = 0;
  uint64_t fingerprint = 0;  // of the sizes of the right values, in any order

  ATTNCHECK_HOST_DEVICE void merge(const RowTally& other) {
    squares += other.squares;
    graded += other.graded;
    fingerprint += other.fingerprint;
  }
};

struct WorstElement {
  int64_t position = INT64_MAX;
  double share = -1;
  double got = 0;

  // Of equal ones, the first stays.
  ATTNCHECK_HOST_DEVICE void merge(const WorstElement& other) {
    if (other.share > share || (other.share == share && other.position < position)) {
      *this = other;
    }
  }
};

// Most are as in OutputScore. No output that can be judged has 2^31 elements.
struct Tally {
  WorstElement worst;
  double max_error = 0;
  double max_ulps = 0;
  double lean = 0;
  double sizes = 0;  // of the right values
  double squared_values = 0;
  double squared_errors = 0;
  int32_t elements = 0;
  int32_t over_budget = 0;
  int32_t exact = 0;
  int32_t uninformative = 0;
  int32_t within[kShareEdgeCount] = {};  // each edge

  ATTNCHECK_HOST_DEVICE void merge(const Tally& other) {
    worst.merge(other.worst);
    max_error = larger_or_nan(max_error, other.max_error);
    max_ulps = larger_or_nan(max_ulps, other.max_ulps);
    lean += other.lean;
    sizes += other.sizes;
    squared_values += other.squared_values;
    squared_errors += other.squared_errors;
    elements += other.elements;
    over_budget += other.over_budget;
    exact += other.exact;
    uninformative += other.uninformative;
    for (int edge = 0; edge < kShareEdgeCount; ++edge) {
      within[edge] += other.within[edge];
    }
  }
};

}  // namespace attncheck::reference::gpu
