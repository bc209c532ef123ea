#include "judge/dropout_pattern.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "judge/correlation.h"

namespace attncheck {
namespace {

DropoutPattern drawn_pattern(const Shape& shape, double rate, uint64_t seed) {
  std::mt19937_64 generator(seed);
  DropoutPattern pattern{shape, std::vector<Fate>(element_count(shape))};
  std::ranges::generate(pattern.fates, [&] {
    return static_cast<double>(generator() >> 11) * 0x1p-53 < rate ? Fate::dropped : Fate::kept;
  });
  return pattern;
}

std::string symptom_of(const DropoutPattern& pattern, double rate) {
  return find_pattern_fault(pattern, rate).value_or(PatternFault()).symptom;
}

TEST(Correlation, CountsCoincidencesAtEachDistance) {
  EXPECT_EQ(Correlation({1, 0, 1})({0, 1, 1}), (std::vector<double>{0, 1, 1, 1, 1}));
  EXPECT_EQ(Correlation({1})({1}), std::vector<double>{1});
}

TEST(DropoutPattern, IndependentDrawsPassAtEveryRateAndShape) {
  const Shape shapes[] = {{1, 1, 1, 1}, {1, 1, 3, 2}, {2, 3, 17, 17}, {1, 1, 1, 900}};
  uint64_t seed = 0;
  for (const double rate : {1e-4, 0.03, 0.1, 0.5, 0.8, 0.999}) {
    for (int round = 0; round < 100; ++round) {
      const Shape& shape = shapes[round % std::size(shapes)];
      const DropoutPattern first = drawn_pattern(shape, rate, ++seed);
      EXPECT_EQ(symptom_of(first, rate), "") << seed;
      EXPECT_FALSE(find_shared_draws(first, drawn_pattern(shape, rate, ++seed), rate, "")) << seed;
    }
  }
}

TEST(DropoutPattern, ARateMayBeOffByOneStepOfAByte) {
  const Shape shape = {1, 1, 500, 500};
  EXPECT_EQ(symptom_of(drawn_pattern(shape, 0.1 + 1.0 / 256, 1), 0.1), "");
  EXPECT_EQ(symptom_of(drawn_pattern(shape, 0.11, 1), 0.1), "rate");
}

TEST(DropoutPattern, OneRepeatedRowAmongManyShows) {
  DropoutPattern pattern = drawn_pattern({1, 1, 4, 2000}, 0.1, 1);
  std::copy_n(pattern.fates.begin(), 2000, pattern.fates.end() - 2000);
  EXPECT_EQ(symptom_of(pattern, 0.1), "independence");
}

TEST(DropoutPattern, HiddenWeightsSayNothing) {
  DropoutPattern pattern = drawn_pattern({1, 2, 60, 60}, 0.5, 1);
  for (int64_t i = 0; i < std::ssize(pattern.fates); ++i) {
    pattern.fates[i] = i % 60 > i / 60 % 60 ? Fate::unknown : pattern.fates[i];
  }
  EXPECT_EQ(symptom_of(pattern, 0.5), "");
}

}  // namespace
}  // namespace attncheck
