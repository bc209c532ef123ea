#include "reference/products.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "core/vector_loops.h"
#include "reference/fast/panel.h"

namespace attncheck::reference {
namespace {

// Packing panels would take longer than the product itself.
bool is_small_or_thin(ProductSize size) {
  return std::min({size.rows, size.depth, size.columns}) < 4 ||
         size.rows * size.depth * size.columns <= 512;
}

// Terms are fused and added in the order that fast::multiply has, so the bits are the same.
template <bool kWithSquares>
void multiply_directly(ProductSize size, const double* __restrict a, const double* __restrict b,
                       double* __restrict sums, double* __restrict squares) {
  const auto [rows, depth, columns] = size;
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t k = 0; k < depth; ++k) {
      const double x = a[i * depth + k];
      for (int64_t j = 0, at = i * columns; j < columns; ++j, ++at) {
        const double y = b[k * columns + j];
        sums[at] = std::fma(x, y, sums[at]);
        if constexpr (kWithSquares) {
          squares[at] = std::fma(x * x, y * y, squares[at]);
        }
      }
    }
  }
}

// The same for one column, whose sums stay in registers.
void multiply_by_column(ProductSize size, const double* a, const double* b, double* sums,
                        double* squares) {
  for (int64_t i = 0; i < size.rows; ++i, a += size.depth) {
    double sum = 0;
    double of_squares = 0;
    for (int64_t k = 0; k < size.depth; ++k) {
      sum = std::fma(a[k], b[k], sum);
      of_squares = std::fma(a[k] * a[k], b[k] * b[k], of_squares);
    }
    sums[i] = sum;
    if (squares != nullptr) {
      squares[i] = of_squares;
    }
  }
}

std::vector<double> squares_of(const double* values, int64_t count) {
  std::vector<double> squares(values, values + count);
  for (double& value : squares) {
    value *= value;
  }
  return squares;
}

// Numbers as high + low.
struct Pairs {
  explicit Pairs(int64_t count) : high(count), low(count) {}

  // Whether the products of two such numbers, their low parts and their sums all stay normal.
  bool set(int64_t at, long double value) {
    constexpr double kLargest = 0x1p400;
    const auto nearest = static_cast<double>(value);
    high[at] = nearest;
    low[at] = static_cast<double>(value - nearest);
    const double size = std::abs(nearest);
    return (size < kLargest && size > 1 / kLargest) || value == 0;
  }

  std::vector<double> high;
  std::vector<double> low;
};

// Of `b`. A row of sums and of their errors stays in the level 1 cache beside many of its rows.
constexpr int64_t kPairColumns = 32;

// One row of `a` times `width` columns of `b`. The error of each product is exact by a fused
// multiply-add, and that of each sum by Knuth's two-sum.
void add_pair_products(const double* a_high, const double* a_low, int64_t depth, const Pairs& b,
                       int64_t width, double* __restrict sums, double* __restrict errors) {
  for (int64_t k = 0; k < depth; ++k) {
    const double high = a_high[k];
    const double low = a_low[k];
    if (high == 0) {
      continue;
    }
    const double* b_high = &b.high[k * width];
    const double* b_low = &b.low[k * width];
    for (int64_t j = 0; j < width; ++j) {
      const double term = high * b_high[j];
      const double rest = std::fma(high, b_low[j], std::fma(high, b_high[j], -term));
      const double sum = sums[j] + term;
      const double taken = sum - sums[j];
      const double lost = (sums[j] - (sum - taken)) + (term - taken);
      errors[j] += lost + std::fma(low, b_high[j], rest);
      sums[j] = sum;
    }
  }
}

}  // namespace

void multiply_f64(ProductSize size, const double* a, const double* b, double* sums,
                  double* squares) {
  const auto [rows, depth, columns] = size;
  if (!is_small_or_thin(size) || !has_fused_multiply_add()) {
    fast::multiply(rows, depth, columns, a, b, sums);
    if (squares != nullptr) {
      fast::multiply(rows, depth, columns, squares_of(a, rows * depth).data(),
                     squares_of(b, depth * columns).data(), squares);
    }
  } else if (columns == 1) {
    vectorized([=] { multiply_by_column(size, a, b, sums, squares); });
  } else if (squares != nullptr) {
    std::fill_n(sums, rows * columns, 0);
    std::fill_n(squares, rows * columns, 0);
    vectorized([=] { multiply_directly<true>(size, a, b, sums, squares); });
  } else {
    std::fill_n(sums, rows * columns, 0);
    vectorized([=] { multiply_directly<false>(size, a, b, sums, nullptr); });
  }
}

bool multiply_in_pairs(ProductSize size, const long double* a, const long double* b, Factor b_is,
                       long double* sums) {
  // Splitting or joining a number costs about as much as one product in long double.
  if (std::min({size.rows, size.depth, size.columns}) < 3 || !has_fused_multiply_add()) {
    return false;
  }
  bool fits = true;
  Pairs left(size.rows * size.depth);
  for (int64_t at = 0; at < size.rows * size.depth; ++at) {
    fits = left.set(at, a[at]) && fits;
  }
  const int64_t down = b_is == Factor::transposed ? 1 : size.columns;
  const int64_t across = b_is == Factor::transposed ? size.depth : 1;
  Pairs right(size.depth * std::min(size.columns, kPairColumns));
  for (int64_t first = 0; fits && first < size.columns; first += kPairColumns) {
    const int64_t width = std::min(kPairColumns, size.columns - first);
    for (int64_t k = 0; k < size.depth; ++k) {
      for (int64_t j = 0; j < width; ++j) {
        fits = right.set(k * width + j, b[k * down + (first + j) * across]) && fits;
      }
    }
    for (int64_t i = 0; fits && i < size.rows; ++i) {
      std::array<double, kPairColumns> high = {};
      std::array<double, kPairColumns> low = {};
      vectorized([&] {
        add_pair_products(&left.high[i * size.depth], &left.low[i * size.depth], size.depth, right,
                          width, high.data(), low.data());
      });
      for (int64_t j = 0; j < width; ++j) {
        sums[i * size.columns + first + j] = static_cast<long double>(high[j]) + low[j];
      }
    }
  }
  return fits;
}

}  // namespace attncheck::reference
