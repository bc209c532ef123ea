// Row-major f32 matrices, and the products that every kernel here is made of.
#pragma once

#include <span>
#include <vector>

#include "core/tensor.h"
#include "selftest/faults/quirks.h"

namespace attncheck::faults {

struct Matrix {
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<float> values;

  Matrix() = default;
  Matrix(int64_t row_count, int64_t col_count);
  // The last axis becomes the columns, and all the others the rows.
  explicit Matrix(const Tensor& tensor);

  std::span<float> row(int64_t i) { return {values.data() + i * cols, static_cast<size_t>(cols)}; }
  std::span<const float> row(int64_t i) const {
    return {values.data() + i * cols, static_cast<size_t>(cols)};
  }
  float& at(int64_t i, int64_t j) { return values[i * cols + j]; }
  float at(int64_t i, int64_t j) const { return values[i * cols + j]; }

  Matrix row_block(int64_t first, int64_t count) const;
  Matrix column_block(int64_t first, int64_t count) const;
  void paste(const Matrix& block, int64_t first_row, int64_t first_col = 0);
  Matrix transposed() const;
};

template <class Function>
Matrix mapped(Matrix matrix, const Function& function) {
  for (float& value : matrix.values) {
    value = function(value);
  }
  return matrix;
}

// Quirks::operand, and so on, of every element.
Matrix as_operand(Matrix matrix, const Quirks& quirks);
Matrix as_summand(Matrix matrix, const Quirks& quirks);
Matrix as_intermediate(Matrix matrix, const Quirks& quirks);

// An input that goes straight into a matrix product.
Matrix load_operand(const Tensor& tensor, const Quirks& quirks);
void store(const Tensor& output, Matrix matrix, const Quirks& quirks);

struct Term {
  float weight;
  const float* row;
};

// sum += Σ weight · row. Rows that are left out of `terms` are never read.
void add_terms(std::span<float> sum, std::span<const Term> terms, const Quirks& quirks);

// sum += left · right[:, first_col:], as wide as `sum`.
void add_product(std::span<float> sum, std::span<const float> left, const Matrix& right,
                 int64_t first_col, const Quirks& quirks);

Matrix product(const Matrix& left, const Matrix& right, const Quirks& quirks);

// `addend` has the same shape, or one row that is added to every row.
Matrix plus(Matrix matrix, const Matrix& addend, const Quirks& quirks);

void softmax_in_place(std::span<float> scores);

inline int64_t round_up(int64_t size, int64_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

// One batch item and head of a mask or bias. Without data, the tensor is absent.
struct Plane {
  const float* data = nullptr;
  int64_t row_stride = 0;
  int64_t col_stride = 0;

  float at_or(int64_t i, int64_t j, float absent) const {
    return data == nullptr ? absent : data[i * row_stride + j * col_stride];
  }
};

// An optional tensor that broadcasts to [B,H,Lq,Lk].
class Planes {
 public:
  explicit Planes(const Tensor* tensor);

  Plane of(int64_t batch, int64_t head) const;
  bool shared_by_batch() const { return strides_[0] == 0; }

 private:
  std::vector<float> values_;
  Shape strides_ = Shape(4, 0);
};

}  // namespace attncheck::faults
