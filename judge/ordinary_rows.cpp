#include "judge/ordinary_rows.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/codecs.h"
#include "core/vector_loops.h"

namespace attncheck {
namespace {

// Σ term(c) over a row. The terms are worked out a vector at a time, and summed in a fixed order.
template <class Term>
double sum_over_row(int64_t width, Term term) {
  return vectorized([=] {
    constexpr int64_t kRun = 64;
    std::array<double, kRun> terms;
    double sum = 0;
    for (int64_t first = 0; first < width; first += kRun) {
      const int64_t count = std::min(kRun, width - first);
      for (int64_t c = 0; c < count; ++c) {
        terms[c] = term(first + c);
      }
      sum = std::accumulate(terms.begin(), terms.begin() + count, sum);
    }
    return sum;
  });
}

template <class Round>
double lean_with(const RowUnderTest& row, Round round) {
  return sum_over_row(row.width, [=](int64_t c) {
    const double lean = (row.got[c] - round(row.expected[c])) * (1 / row.sigmas[c]);
    const double outward = std::copysign(1.0, row.expected[c]) * lean;
    return row.sigmas[c] > 0 ? outward : 0;
  });
}

}  // namespace

bool is_ordinary(const RowUnderTest& row, const OrdinaryLimits& limits) {
  return vectorized([=] {
    int64_t met = 0;
    for (int64_t c = 0; c < row.width; ++c) {
      const double error = std::abs(row.got[c] - row.expected[c]);
      met += error < INFINITY ? 1 : 0;
      met += error <= limits.error ? 1 : 0;
      met += error <= limits.relative_error * std::abs(row.expected[c]) ? 1 : 0;
      met += error / row.budgets[c] <= limits.share ? 1 : 0;
      met += row.budgets[c] <= limits.budget ? 1 : 0;
    }
    return met == 5 * row.width;
  });
}

SquareSum grade_ordinary(const RowUnderTest& row, SquareSum* channels) {
  const double sum = sum_over_row(row.width, [=](int64_t c) {
    const double error = (row.got[c] - row.expected[c]) * (1 / row.sigmas[c]);
    const bool is_graded = row.sigmas[c] > 0;
    const double squared = is_graded ? error * error : 0;
    channels[c].add({squared, is_graded ? 1 : 0});
    return squared;
  });
  return {sum, std::count_if(row.sigmas, row.sigmas + row.width, [](double x) { return x > 0; })};
}

double lean_of_ordinary(const RowUnderTest& row, DType dtype) {
  if (dtype == DType::bf16) {
    return lean_with(row, [](double x) { return codecs::Brain::load(codecs::Brain::store(x)); });
  }
  if (dtype == DType::f16) {
    return lean_with(row, [](double x) { return codecs::Half::load(codecs::Half::store(x)); });
  }
  return lean_with(row, [dtype](double x) { return round_to(dtype, x); });
}

}  // namespace attncheck
