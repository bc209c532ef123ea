// A row-major table of numbers, and the scalar steps that the variants have in common.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "core/tensor.h"

namespace attncheck::loop {

template <class T>
struct Grid {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<T> values;

  Grid() = default;
  Grid(int64_t row_count, int64_t column_count)
      : rows(row_count), columns(column_count), values(row_count * column_count) {}
  // The last axis gives the columns, and all the others the rows.
  explicit Grid(const Tensor& tensor)
      : rows(tensor.size() / tensor.dim(-1)), columns(tensor.dim(-1)), values(tensor.values<T>()) {}

  T* operator[](int64_t row) { return values.data() + row * columns; }
  const T* operator[](int64_t row) const { return values.data() + row * columns; }

  void write_to(const Tensor& tensor) const { tensor.assign(std::span<const T>(values)); }

  // Columns head·width and up.
  Grid head(int64_t index, int64_t width) const {
    Grid part(rows, width);
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n((*this)[row] + index * width, width, part[row]);
    }
    return part;
  }

  void append(const Grid& more) {
    values.insert(values.end(), more.values.begin(), more.values.end());
    rows += more.rows;
  }

  void add(const Grid& other) {
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] += other.values[i];
    }
  }

  void add_to_rows(const T* bias) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        (*this)[row][column] += bias[column];
      }
    }
  }
};

// Partial sums that do not wait for each other, which a compiler can keep in vectors. Their number
// is fixed, so the result is the same on every CPU.
template <class T>
T dot(const T* a, const T* b, int64_t count) {
  constexpr int64_t kParts = 8;
  std::array<T, kParts> parts = {};
  int64_t i = 0;
  for (; i + kParts <= count; i += kParts) {
#pragma omp simd
    for (int64_t part = 0; part < kParts; ++part) {
      parts[part] += a[i + part] * b[i + part];
    }
  }
  T sum = 0;
  for (; i < count; ++i) {
    sum += a[i] * b[i];
  }
  for (int64_t part = 0; part < kParts / 2; ++part) {
    sum += parts[part] + parts[part + kParts / 2];
  }
  return sum;
}

template <class T>
void add_scaled(T* sum, T factor, const T* term, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    sum[i] += factor * term[i];
  }
}

// x·weightᵀ
template <class T>
Grid<T> project(const Grid<T>& x, const Grid<T>& weight) {
  Grid<T> y(x.rows, weight.rows);
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t unit = 0; unit < weight.rows; ++unit) {
      y[row][unit] = dot(x[row], weight[unit], x.columns);
    }
  }
  return y;
}

template <class T>
T elu1(T x) {
  return x > 0 ? x + 1 : std::exp(x);
}

template <class T>
T sigmoid(T x) {
  const T small = std::exp(-std::abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

}  // namespace attncheck::loop
