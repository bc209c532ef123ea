#include "properties/diagnosis/spread.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "properties/diagnosis/extent.h"

namespace attncheck {
namespace {

// A rounding acts wherever its contract predicts it. A bug that only fits inside the contract
// leaves the rest of the output far better than its own part.
bool is_even(const Evidence& evidence, const Errors& errors) {
  // Under the contract that describes a kernel, its heads grade between 0.3 and 0.8.
  constexpr double kMostUneven = 2.5;
  if (!evidence.is_local()) {
    return true;
  }
  const Place place = with_whole_rows(evidence.place, evidence.spec());
  const Level inside = errors.level(place);
  const Level outside = level_outside(errors, evidence.spec(), place);
  const double rows =
      static_cast<double>(inside.elements) / static_cast<double>(evidence.spec().row_width());
  // The place was chosen for its errors, which favours the unlucky among few rows.
  const double luck = 2 / std::sqrt(std::max(rows, 1.0));
  return outside.graded == 0 || inside.grade() <= (kMostUneven + luck) * outside.grade();
}

// What fails by rounding is the tip of a tail, so some rows that pass come close to it. This asks
// nothing of the looser contract, which may be too wide to grade the wrong rows at all.
bool has_near_misses(const Errors& claimed) {
  constexpr double kWidestGap = 3;
  // Fewer elements have no tail to speak of, and wrong rows that are the rule are no tip.
  const int64_t least_right = std::max<int64_t>(1024, std::ssize(claimed.got()) / 2);
  const int64_t width = claimed.spec().row_width();
  Level wrong;
  int64_t right = 0;
  double loudest_right = 0;
  for (int64_t row = 0; row < std::ssize(claimed.got()); row += width) {
    const int64_t wrong_before = wrong.graded;
    double loudest = 0;
    for (int64_t i = row; i < row + width; ++i) {
      loudest = std::max(loudest, claimed.deviation(i));
      wrong.add(claimed.is_wrong(i) ? Level{std::pow(claimed.deviation(i), 2), 1} : Level());
    }
    if (wrong.graded == wrong_before && loudest > 0) {
      right += width;
      loudest_right = std::max(loudest_right, loudest);
    }
  }
  return right < least_right || wrong.grade() <= kWidestGap * loudest_right;
}

// The errors that are worst under the claimed contract must be ordinary under the offered one.
bool predicts_the_worst(const Evidence& evidence, const Errors& offered) {
  const Errors& claimed = evidence.errors;
  constexpr int64_t kWorst = 16;
  // A kernel's worst rows may grade this high, however low the whole output does.
  constexpr double kUsualGrade = 0.8;
  constexpr double kLeastLimit = 3;
  std::vector<int64_t> worst(claimed.got().size());
  std::iota(worst.begin(), worst.end(), 0);
  const auto end = worst.begin() + std::min(kWorst, std::ssize(worst));
  std::ranges::partial_sort(worst, end, std::greater(),
                            [&](int64_t i) { return claimed.deviation(i); });
  Level level;
  std::for_each(worst.begin(), end, [&](int64_t i) {
    level.add({std::pow(offered.deviation(i), 2), 1});
  });
  const double largest_gaussian = std::sqrt(2 * std::log(static_cast<double>(worst.size())));
  const double overall = offered.level(whole_of(evidence.spec())).grade();
  const double usual = std::clamp(overall, kUsualGrade, kCleanGrade);
  return level.grade() <= std::max(kLeastLimit, usual * largest_gaussian);
}

// No rounding knows one channel from another.
bool has_an_odd_channel(const Errors& errors) {
  // Rounding gives up to 2 on real activations, and a channel that is 2% off in bf16 about 10.
  constexpr double kMostOdd = 3;
  constexpr int64_t kLeastOthers = 7;
  const int64_t width = errors.spec().row_width();
  std::vector<Level> channels(width);
  Level all;
  for (int64_t i = 0; i < std::ssize(errors.got()); ++i) {
    const Level one = {std::pow(errors.deviation(i), 2), errors.deviation(i) > 0 ? 1 : 0};
    channels[i % width].add(one);
    all.add(one);
  }
  const Level odd = std::ranges::max(channels, {}, &Level::squares);
  const Level others = level_between(all, odd);
  // It is the worst of many, which favours the unlucky among few rows.
  const double luck = 4 / std::sqrt(static_cast<double>(std::max<int64_t>(odd.graded, 1)));
  return others.graded >= kLeastOthers * odd.graded &&
         odd.grade() > (kMostOdd + luck) * others.grade();
}

// One factor fits any narrower row, and the last axis of `lse` holds no channels.
bool has_channels(const TensorSpec& output) {
  constexpr int64_t kLeastWidth = 4;
  return output.row_width() >= kLeastWidth && output.axes.back() != "Lq";
}

// A rounding is as likely to shrink a row as to enlarge it, and truncating only shrinks.
bool enlarges_every_row(const Errors& errors) {
  // Chance does that to so many rows once in 64 times, and then only the advice is lost.
  constexpr int64_t kLeastRows = 6;
  const int64_t width = errors.spec().row_width();
  int64_t enlarged = 0;
  for (int64_t row = 0; row < std::ssize(errors.got()); row += width) {
    double along = 0;
    for (int64_t i = row; i < row + width; ++i) {
      const double error = errors.got()[i] - errors.expected()[i];
      along += errors.deviation(i) > 0 ? error * errors.expected()[i] : 0;
    }
    if (along < 0) {
      return false;
    }
    enlarged += along > 0 ? 1 : 0;
  }
  return enlarged >= kLeastRows;
}

bool adds_a_flush(const Precision& claimed, const Precision& offered) {
  return offered.flushes_f16 && !claimed.flushes_f16;
}

}  // namespace

std::optional<FactorRange> factors_of_rows(const Errors& errors) {
  // Truncation leaves a fifth or more, even of a row that is a copy of one value.
  constexpr double kLeastScatter = 0.05;
  // A row of a state may be one rounded feature times exact values.
  const bool is_state = errors.spec().name != "out" && !is_gradient(errors.spec().name);
  if (is_state || !has_channels(errors.spec())) {
    return std::nullopt;
  }
  const int64_t width = errors.spec().row_width();
  double squares = 0;
  double by_factors = 0;
  FactorRange factors = {INFINITY, -INFINITY};
  for (int64_t row = 0; row < std::ssize(errors.got()); row += width) {
    double along = 0;
    double length = 0;
    int64_t graded = 0;
    for (int64_t i = row; i < row + width; ++i) {
      if (errors.is_wrong(i) && errors.deviation(i) == 0) {
        return std::nullopt;
      }
      if (errors.deviation(i) > 0) {
        const double value = errors.expected()[i] / errors.sigma()[i];
        along += value * (errors.got()[i] - errors.expected()[i]) / errors.sigma()[i];
        length += value * value;
        squares += std::pow(errors.deviation(i), 2);
        ++graded;
      }
    }
    if (graded > 1 && length > 0) {
      by_factors += along * along / length;
      factors = {std::min(factors.least, 1 + along / length),
                 std::max(factors.most, 1 + along / length)};
    }
  }
  const bool scatters = !(squares - by_factors < kLeastScatter * kLeastScatter * squares);
  return scatters ? std::nullopt : std::optional(factors);
}

// A flush is no noise: it takes single values, and leaves their neighbours alone.
bool may_be_rounding(const Evidence& evidence, const Precision& claimed, const Precision& offered) {
  return evidence.witness.grading == Grading::off || adds_a_flush(claimed, offered) ||
         has_near_misses(evidence.errors);
}

bool is_spread_as_predicted(const Evidence& evidence, const Errors& errors,
                            const Precision& claimed, const Precision& offered) {
  if (evidence.witness.grading == Grading::off) {
    return true;
  }
  if (adds_a_flush(claimed, offered)) {
    return is_even(evidence, errors);
  }
  return is_even(evidence, errors) && predicts_the_worst(evidence, errors) &&
         !(has_channels(errors.spec()) && has_an_odd_channel(errors)) && !factors_of_rows(errors) &&
         !enlarges_every_row(errors);
}

}  // namespace attncheck
