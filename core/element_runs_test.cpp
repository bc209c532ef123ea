#include "core/element_runs.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <vector>

#include "core/hash.h"
#include "core/stored/code_rows.h"
#include "core/vector_loops.h"

namespace attncheck {
namespace {

constexpr DType kFp8Types[] = {DType::e4m3, DType::e5m2, DType::e4m3fnuz, DType::e5m2fnuz};

bool are_identical(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

// Every number of `bits` significant bits in these binades, and the doubles on either side of it.
std::vector<double> codes_and_ties(int bits, int least, int most) {
  std::vector<double> values = {0.0, -0.0, 1e-320, 1e300, -1e300};
  for (int exponent = least; exponent <= most; ++exponent) {
    for (int digits = 1 << (bits - 1); digits < 1 << bits; ++digits) {
      const double x = std::ldexp(digits % 3 == 0 ? -digits : digits, exponent - bits + 1);
      values.insert(values.end(), {x, std::nextafter(x, 0.0), std::nextafter(x, 2 * x)});
    }
  }
  return values;
}

TEST(ElementRuns, WholeTensorsRoundTo16BitsAsSingleValuesDo) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    std::vector<double> values =
        dtype == DType::f16 ? codes_and_ties(12, -26, 16) : codes_and_ties(9, -136, 128);
    values.insert(values.begin(), {INFINITY, -INFINITY, NAN});
    const auto rounded = Tensor::from_values(dtype, {std::ssize(values)}, values).values();
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_TRUE(are_identical(rounded[i], round_to(dtype, values[i]))) << values[i];
    }
  }
}

TEST(ElementRuns, WholeTensorsRoundToFp8AsTheGridSays) {
  std::vector<double> values = codes_and_ties(6, -20, 17);
  values.insert(values.begin(), {INFINITY, -INFINITY, NAN});
  for (const DType dtype : kFp8Types) {
    const CodeGrid& grid = fp8_codes(dtype);
    const auto rounded = Tensor::from_values(dtype, {std::ssize(values)}, values).values();
    for (size_t i = 0; i < values.size(); ++i) {
      const double code = grid.round(values[i]);
      const double overflow = grid.has_infinity ? code * INFINITY : NAN;
      ASSERT_TRUE(are_identical(rounded[i], std::abs(code) <= grid.largest ? code : overflow))
          << name_of(dtype) << " " << values[i];
    }
  }
}

TEST(ElementRuns, WholeRowsGetTheNearestCodes) {
  for (const CodeGrid& grid : {kInt8Codes, kE2m1Codes, fp8_codes(DType::e5m2fnuz)}) {
    for (const double last : {1.0, double{INFINITY}, double{NAN}}) {
      std::vector<double> values = codes_and_ties(9, -19, 17);
      values.push_back(last);
      std::vector<double> codes = values;
      move_to_nearest_codes(grid, codes);
      for (size_t i = 0; i < values.size(); ++i) {
        ASSERT_TRUE(are_identical(codes[i], grid.nearest(values[i]))) << values[i];
      }
    }
  }
}

TEST(ElementRuns, JoinAxesOnlyWhereTheStridesAllow) {
  const auto lengths = [](const Tensor& tensor) {
    Shape counts;
    for_each_run(tensor, [&](const ElementRun& run) { counts.push_back(run.count); });
    return counts;
  };
  const Tensor whole = Tensor::zeros(DType::f16, {2, 1, 3, 4});
  EXPECT_EQ(lengths(whole), Shape{24});
  EXPECT_EQ(lengths(whole.slice(2, 1, 3)), Shape(2, 8));
  EXPECT_EQ(lengths(whole.slice(3, 0, 3)), Shape(6, 3));
  EXPECT_EQ(lengths(whole.slice(3, 2, 3)), Shape{6});
  EXPECT_EQ(lengths(whole.broadcast_to({2, 5, 3, 4})), Shape(10, 12));
  EXPECT_EQ(lengths(whole.slice(2, 0, 0)), Shape());
}

TEST(ElementRuns, ScansReachEveryPartOfALongView) {
  std::vector<double> values(6000);
  std::iota(values.begin(), values.end(), -4000);
  values[3] = NAN;
  values[5] = -INFINITY;
  const Tensor odd = Tensor::from_values(DType::f32, {3000, 2}, values).select(1, 1);
  EXPECT_EQ(largest_finite(odd), 3999);
  EXPECT_EQ(largest_finite(odd.slice(0, 1, 3)), 0);
  EXPECT_EQ(find_element(odd, [](double x) { return x > 100; }), Shape{2050});
  EXPECT_EQ(odd.cast(DType::f64).at({2999}), 1999);
}

TEST(VectorLoops, RandomNumbersKeepEveryBit) {
  std::vector<uint64_t> seeds = {0, 1 << 10, ~uint64_t{0}, uint64_t{1} << 63, ~uint64_t{0} >> 1};
  for (uint64_t i = 0; i < 10'000; ++i) {
    seeds.push_back(mix(0, i));
  }
  for (const uint64_t bits : seeds) {
    ASSERT_TRUE(are_identical(signed_unit_in_vectors(bits), signed_unit(bits))) << bits;
  }
}

}  // namespace
}  // namespace attncheck
