#include "reference/products.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "core/hash.h"
#include "core/vector_loops.h"
#include "reference/fast/panel.h"

namespace attncheck::reference {
namespace {

template <class T>
std::vector<T> drawn_factors(int64_t count, uint64_t seed) {
  std::vector<T> values(count);
  for (int64_t i = 0; i < count; ++i) {
    // A third of it fills every bit of T.
    values[i] = i % 7 == 0 ? 0 : T{signed_unit(mix(seed, i))} / 3;
  }
  return values;
}

TEST(Products, ThinOnesHaveTheBitsThatPanelsGive) {
  for (const ProductSize size : {ProductSize{1, 37, 19}, {9, 1, 5}, {6, 41, 1}, {5, 7, 9}}) {
    auto a = drawn_factors<double>(size.rows * size.depth, 1);
    auto b = drawn_factors<double>(size.depth * size.columns, 2);
    std::vector<double> sums(size.rows * size.columns, NAN);
    std::vector<double> squares = sums;
    std::vector<double> wanted = sums;
    multiply_f64(size, a.data(), b.data(), sums.data(), squares.data());
    for (const std::vector<double>* got : {&sums, &squares}) {
      fast::multiply(size.rows, size.depth, size.columns, a.data(), b.data(), wanted.data());
      EXPECT_EQ(*got, wanted);
      for (std::vector<double>* factors : {&a, &b}) {
        for (double& factor : *factors) {
          factor *= factor;
        }
      }
    }
  }
}

TEST(Products, PairsOfDoublesAreAsExactAsLongDouble) {
  if (!has_fused_multiply_add()) {
    GTEST_SKIP() << "this CPU stays with long double";
  }
  const ProductSize size{4, 9, 71};
  const auto a = drawn_factors<long double>(size.rows * size.depth, 1);
  const auto b = drawn_factors<long double>(size.depth * size.columns, 2);
  for (const Factor b_is : {Factor::as_it_is, Factor::transposed}) {
    std::vector<long double> sums(size.rows * size.columns);
    ASSERT_TRUE(multiply_in_pairs(size, a.data(), b.data(), b_is, sums.data()));
    for (int64_t at = 0; at < std::ssize(sums); ++at) {
      const int64_t j = at % size.columns;
      long double wanted = 0;
      long double sizes = 0;
      for (int64_t k = 0; k < size.depth; ++k) {
        const int64_t in_b = b_is == Factor::transposed ? j * size.depth + k : k * size.columns + j;
        const long double term = a[at / size.columns * size.depth + k] * b[in_b];
        wanted += term;
        sizes += std::abs(term);
      }
      // A unit of x86's long double for each term, and one for the result.
      ASSERT_LE(std::abs(sums[at] - wanted), (size.depth + 1) * 0x1p-64L * sizes) << at;
    }
  }
}

TEST(Products, PairsOfDoublesDeclineWhatTheyCannotCarry) {
  const ProductSize size{3, 3, 40};
  for (const long double odd : {1e-400L, 1e400L, 1e-200L, 1e200L, HUGE_VALL, std::nanl("")}) {
    for (const bool in_a : {true, false}) {
      auto a = drawn_factors<long double>(size.rows * size.depth, 1);
      auto b = drawn_factors<long double>(size.depth * size.columns, 2);
      (in_a ? a : b).back() = odd;
      std::vector<long double> sums(size.rows * size.columns);
      EXPECT_FALSE(multiply_in_pairs(size, a.data(), b.data(), Factor::as_it_is, sums.data()));
    }
  }
}

}  // namespace
}  // namespace attncheck::reference
