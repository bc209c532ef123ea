// The tiled softmax oracle: one panel of queries against one head's keys, giving the outputs and
// every sum that their budgets need. Panels have one column per query, so all arithmetic is
// vectorized across queries and none across keys.
#pragma once

#include <hwy/aligned_allocator.h>

#include <array>
#include <boost/align/aligned_allocator.hpp>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

#include "reference/fast/panel.h"
#include "reference/fast/score_errors.h"

namespace attncheck::reference::fast {

using PerQuery = std::array<double, kPanelWidth>;

// A vector register that is read across two cache lines costs two reads.
using AlignedValues = std::vector<double, boost::alignment::aligned_allocator<double, 64>>;

// A row-major matrix, with the sizes and the squares of its elements. The sweep needs neither.
struct Moments {
  int64_t columns = 0;
  AlignedValues values;
  AlignedValues sizes;
  AlignedValues squares;

  // The least size that is not 0, and the largest, where they are known.
  double least = 0;
  double largest = INFINITY;

  template <class T, class Allocator>
  StridedOf<T> rows(const std::vector<T, Allocator>& which, int64_t first, int64_t count) const {
    return {which.data() + first * columns, count, columns, columns, 1};
  }
};

// A head's keys and values in f32.
struct Singles {
  std::vector<float> k;
  std::vector<float> v;
  double longest_key = 0;  // by Euclidean length
};

// Panels [count, width] over a tile of keys.
struct ScoreTile {
  double* scores;  // r
  double* errors;  // E
  double* variances;
  double* offsets;
};

struct SweepInput {
  const Moments& k;
  const Moments& v;
  const std::vector<double>& key_sizes;  // Σ|k| for each key
  const double* queries;                 // scaled, as a panel [D, width]
  int64_t width;
  int64_t first_key;  // no query sees a key outside [first_key, end_key)
  int64_t end_key;
  PerQuery first_visible;
  PerQuery end_visible;
  // Fills a panel [count, width] with what is added to the scores: -inf hides. May be empty.
  std::function<void(int64_t first, int64_t count, double* panel)> offsets;
  // Changes the raw scores with their errors, and may hide more keys. It needs `offsets`, and may
  // be empty.
  std::function<void(int64_t first, int64_t count, const ScoreTile& tile)> modify;
  double softcap;
  double sink;
  double base;
  ScoreErrors errors;
  // The variance of a weight's relative error, for a row that sees so many keys.
  std::function<double(double keys)> weight_variance;
  double tiny;  // a weight's absolute error
  // A weight may become 0 if exp(s − m) is below the first of these, or p below the second.
  double least_term;
  double least_weight;
  // Fills a panel [count, width] with what dropout multiplies the weights by. May be empty.
  std::function<void(int64_t first, int64_t count, double* panel)> factors;
  // The queries that the panel holds. Its other columns are 0.
  int64_t count = 0;
  // Allows the bounds to be summed in f32. It gives the share of Σ p·|v| that the budget of a row
  // with so many keys has for rounding. May be empty.
  std::function<double(double keys)> rounding;
  // Giving them allows floors.
  const Singles* singles = nullptr;
  bool wants_slopes = false;
  // Allows the sums that only budgets need to be left at 0.
  bool wants_only_answers = false;

  // Whether the raw score is the final one.
  bool is_plain() const { return softcap == 0 && !offsets; }

  // `first` counts from `first_key`.
  Strided tile_of(const Moments& matrix, int64_t first, int64_t rows) const {
    return matrix.rows(matrix.values, first_key + first, rows);
  }
};

// Sums over the visible keys, with p the weights and e = min(1, p·expm1(δ)).
struct SweepResult {
  PerQuery keys;
  PerQuery top;            // m
  PerQuery total;          // Σ exp(s − m), with the sink
  PerQuery top_key;        // the first key that scores m, or -1
  PerQuery top_error;      // its e, which the sums below leave out
  PerQuery top_delta;      // its δ
  PerQuery challenge;      // the largest s + δ − m among the other keys
  PerQuery errors;         // Σ e
  PerQuery flushed;        // Σ p over the weights that may become 0
  PerQuery mean_delta;     // Σ p·δ
  PerQuery mean_sigma;     // Σ p·(a score's standard deviation)
  PerQuery largest_score;  // of |r|, unless the scores are modified
  // Panels [Dv, width].
  hwy::AlignedFreeUniquePtr<double[]> out;    // Σ p·v
  hwy::AlignedFreeUniquePtr<double[]> sizes;  // Σ p·|v|
  hwy::AlignedFreeUniquePtr<double[]> spread;  // Σ (e + tiny)·|v|, and Σ p·|v| over those weights
  hwy::AlignedFreeUniquePtr<double[]> variance;  // Σ (a weight's variance)·v²
  // The answers are from f32, and the errors above are lower bounds that leave room for that.
  bool is_floor;
  // With floors, if wanted: the slope of `out` by the logarithm of the scale.
  hwy::AlignedFreeUniquePtr<double[]> slopes;
};

SweepResult sweep_softmax(const SweepInput& input);

// What one pass over a matrix tells.
struct Survey {
  std::vector<double> row_sizes;    // Σ|x|, which is not finite if an element is not
  std::vector<double> column_sums;  // Σx
  // [blocks, columns]: the largest |x| in each block of kSurveyBlock rows.
  std::vector<double> block_sizes;
};

inline constexpr int64_t kSurveyBlock = 32;

// Also sets the matrix's `least` and `largest`.
Survey survey(Moments& matrix);

Singles singles_of(const Moments& k, const Moments& v);

}  // namespace attncheck::reference::fast
