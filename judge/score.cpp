#include "judge/score.h"

#include <algorithm>
#include <bit>
#include <unordered_set>

#include "core/hash.h"
#include "core/parallel.h"
#include "core/vector_loops.h"
#include "judge/ordinary_rows.h"
#include "reference/budgets/error_model.h"

namespace attncheck {
namespace {

using reference::Allowance;

// With few independent rows the grade is noisy, and the limit rises to 9 for a single one.
double grade_limit(double rows) {
  return std::max(kGradeLimit, 1 + 8 / std::sqrt(rows));
}

// Truncating gives 0.7 or more. The mean of N unbiased rows scatters by at most 1/√N.
double bias_limit(double rows) {
  return std::max(0.35, 0.1 + 5 / std::sqrt(rows));
}

// NaN counts as larger than any number, so that it never vanishes in a maximum.
void raise(double& largest, double value) {
  if (!std::isnan(largest) && !(value <= largest)) {
    largest = value;
  }
}

class Scorer {
 public:
  Scorer(const TensorSpec& spec, std::span<const double> got, std::span<const double> expected,
         const Allowance& allowance, bool takes_bias)
      : spec_(spec),
        got_(got),
        expected_(expected),
        allowance_(allowance),
        takes_bias_(takes_bias),
        channels_(expected.empty() ? 0 : spec.row_width()) {
    score_.output = spec.name;
  }

  SquareSum add_row(int64_t begin, int64_t end) {
    const std::span magnitudes(allowance_.magnitude.data() + begin, end - begin);
    const double row_size = vectorized([&] { return largest_finite(magnitudes); });
    SquareSum row;
    if (!add_ordinary_row(begin, row_size, row)) {
      for (int64_t i = begin; i < end; ++i) {
        const SquareSum element = add_element(i, row_size);
        row.add(element);
        channels_[i - begin].add(element);
      }
    }
    graded_.add(row);
    if (row.count > 0 && distinct_rows_.size() < kRowsThatCount) {
      // A sum, since neither signs nor the order of channels change a row's roundings.
      uint64_t fingerprint = 0;
      for (int64_t i = begin; i < end; ++i) {
        // In f32, so that the oracle's own rounding does not tell equal rows apart.
        fingerprint += mix(0, std::bit_cast<uint32_t>(static_cast<float>(std::abs(expected_[i]))));
      }
      distinct_rows_.insert(fingerprint);
    }
    return row;
  }

  const std::vector<SquareSum>& channels() const { return channels_; }

  // `later` has scored the rows that follow.
  void merge(const Scorer& later) {
    const OutputScore& other = later.score_;
    score_.elements += other.elements;
    score_.over_budget += other.over_budget;
    score_.exact += other.exact;
    score_.uninformative += other.uninformative;
    if (later.worst_ >= 0 && (worst_ < 0 || other.worst_share > score_.worst_share)) {
      score_.worst_share = other.worst_share;
      worst_ = later.worst_;
    }
    raise(score_.max_error, other.max_error);
    raise(score_.max_ulps, other.max_ulps);
    graded_.add(later.graded_);
    for (size_t c = 0; c < channels_.size(); ++c) {
      channels_[c].add(later.channels_[c]);
    }
    lean_ += later.lean_;
    distinct_rows_.insert(later.distinct_rows_.begin(), later.distinct_rows_.end());
  }

  OutputScore finish() {
    if (worst_ >= 0) {
      score_.worst_index = unravel(worst_, spec_.shape);
      score_.got = got_[worst_];
      score_.expected = expected_[worst_];
      score_.budget = allowance_.budget[worst_];
    }
    set_grades(score_, graded_, takes_bias_ ? std::optional(lean_) : std::nullopt,
               std::min(static_cast<double>(distinct_rows_.size()), allowance_.independent_rows));
    return score_;
  }

 private:
  // Does what add_element would, for a row that is_ordinary. Else it returns false.
  bool add_ordinary_row(int64_t begin, double row_size, SquareSum& row) {
    if (worst_ < 0 || row_size == 0 || !allowance_.other_branches.empty()) {
      return false;
    }
    const RowUnderTest tested{.got = got_.data() + begin,
                              .expected = expected_.data() + begin,
                              .budgets = allowance_.budget.data() + begin,
                              .sigmas = allowance_.sigma.data() + begin,
                              .width = std::ssize(channels_)};
    if (!is_ordinary(tested, {std::min(score_.worst_share, 1.0), score_.max_error,
                              score_.max_ulps * unit_, kInformativeShare * row_size})) {
      return false;
    }
    score_.elements += tested.width;
    row = grade_ordinary(tested, channels_.data());
    lean_ += takes_bias_ ? lean_of_ordinary(tested, spec_.dtype) : 0;
    return true;
  }

  SquareSum add_element(int64_t i, double row_size) {
    const double expected = expected_[i];
    const double budget = allowance_.budget[i];
    double share = error_share(got_[i], expected, budget);
    const auto& branches = allowance_.other_branches;
    const auto other = branches.empty() ? branches.end() : branches.find(i);
    const bool has_other = other != branches.end();
    if (has_other) {
      share = std::min(share, error_share(got_[i], other->second.value, other->second.budget));
    }
    ++score_.elements;
    score_.over_budget += share > 1 ? 1 : 0;
    if (worst_ < 0 || share > score_.worst_share) {
      score_.worst_share = share;
      worst_ = i;
    }
    const double widest = has_other ? std::max(budget, other->second.budget) : budget;
    if (!std::isfinite(expected) || (row_size == 0 && std::isfinite(widest))) {
      ++score_.exact;
    } else if (!(widest <= kInformativeShare * row_size)) {
      ++score_.uninformative;
    }
    const double error = same_value(got_[i], expected) ? 0 : got_[i] - expected;
    raise(score_.max_error, std::abs(error));
    // A step is at least unit·|expected|, so most errors cannot be the largest.
    if (!(std::abs(error) <= score_.max_ulps * unit_ * std::abs(expected))) {
      raise(score_.max_ulps, std::abs(error) / ulp_of(spec_.dtype, expected));
    }
    if (!(allowance_.sigma[i] > 0) || !std::isfinite(error) || has_other) {
      return {};
    }
    const double per_sigma = 1 / allowance_.sigma[i];
    if (takes_bias_) {
      // On values with few bits, even exact rounding can lean.
      const double lean = (got_[i] - round_to(spec_.dtype, expected)) * per_sigma;
      lean_ += std::copysign(1.0, expected) * lean;
    }
    return {reference::square(error * per_sigma), 1};
  }

  const TensorSpec& spec_;
  std::span<const double> got_;
  std::span<const double> expected_;
  const Allowance& allowance_;
  bool takes_bias_;
  double unit_ = format_of(spec_.dtype).unit;
  std::vector<SquareSum> channels_;
  OutputScore score_;
  int64_t worst_ = -1;
  SquareSum graded_;
  double lean_ = 0;
  std::unordered_set<uint64_t> distinct_rows_;
};

}  // namespace

bool bias_is_telling(const TensorSpec& spec, const Allowance& allowance,
                     const Precision& precision) {
  const double output_unit = format_of(spec.dtype).unit;
  const double plain_unit = precision[Role::accumulator].unit;
  const double drift = reference::summation_drift(allowance.longest_sum + reference::kFew,
                                                  precision[Role::state].unit);
  return !allowance.may_lean && drift < output_unit / 16 && plain_unit < output_unit / 256 &&
         precision[Role::intermediate].unit <= plain_unit && !precision[Role::operand].truncates;
}

void set_grades(OutputScore& score, const SquareSum& graded, std::optional<double> lean,
                double rows) {
  if (graded.count == 0) {
    return;
  }
  score.grade = std::sqrt(graded.mean());
  score.grade_limit = grade_limit(rows);
  if (lean) {
    score.bias = *lean / static_cast<double>(graded.count);
    score.bias_limit = bias_limit(rows);
  }
}

ScoredOutput score_output(const TensorSpec& spec, std::span<const double> got,
                          std::span<const double> expected, const Allowance& allowance,
                          const Precision& precision, const std::optional<RowFilter>& filter) {
  // The runs do not depend on the threads, so neither do the sums.
  constexpr int64_t kElementsPerRun = 1 << 16;
  // Each run has a sum for every channel, which should be small beside its rows.
  constexpr int64_t kLeastRowsPerRun = 16;
  const int64_t width = spec.row_width();
  const int64_t run =
      std::max<int64_t>(width, 1) * std::max(kElementsPerRun / (width + 1), kLeastRowsPerRun);
  const int64_t stride = filter ? row_major_strides(spec.shape)[filter->axis] : 1;
  std::vector<Scorer> scorers(
      std::ssize(expected) / run + 1,
      Scorer(spec, got, expected, allowance, bias_is_telling(spec, allowance, precision)));
  std::vector<SquareSum> rows(std::ssize(expected) / std::max<int64_t>(width, 1));
  parallel_for(std::ssize(scorers), [&](int64_t i) {
    for (int64_t row = i * run; row < std::min((i + 1) * run, std::ssize(expected)); row += width) {
      const int64_t index = filter ? row / stride % spec.shape[filter->axis] : 0;
      if (!filter || (index >= filter->range.begin && index < filter->range.end)) {
        rows[row / width] = scorers[i].add_row(row, row + width);
      }
    }
  });
  for (size_t i = 1; i < scorers.size(); ++i) {
    scorers[0].merge(scorers[i]);
  }
  return {scorers[0].finish(), std::move(rows), scorers[0].channels()};
}

Gap gap_between(std::span<const double> a, std::span<const double> b, const Allowance& of_a,
                const Allowance& of_b) {
  Gap gap;
  for (int64_t i = 0; i < std::ssize(a); ++i) {
    if (same_value(a[i], b[i])) {
      continue;
    }
    raise(gap.max_difference, std::abs(a[i] - b[i]));
    const double budget = of_a.budget[i] + of_b.budget[i];
    const bool free = !std::isfinite(budget) || of_a.other_branches.contains(i) ||
                      of_b.other_branches.contains(i);
    const double share = free ? 0 : error_share(a[i], b[i], budget);
    if (share > gap.share) {
      gap.share = share;
      gap.position = i;
    }
  }
  return gap;
}

}  // namespace attncheck
