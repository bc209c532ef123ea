// Matrices of any scalar type, and moving them in and out of tensors.
#pragma once

#include <Eigen/Core>

#include <cmath>
#include <type_traits>
#include <vector>

#include "core/tensor.h"

namespace attncheck::reference {

using Index = Eigen::Index;
using Indices = std::vector<Index>;

template <class T>
using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Mask = Matrix<bool>;

// The formulas call these unqualified, so that other scalar types bring their own.
using std::abs;
using std::cos;
using std::exp;
using std::isfinite;
using std::log;
using std::pow;
using std::sin;
using std::sqrt;
using std::tanh;

// The last axis gives the columns, and all the others the rows.
template <class T>
Matrix<T> load(const Tensor& tensor) {
  Index rows = 1;
  for (int axis = 0; axis + 1 < tensor.rank(); ++axis) {
    rows *= tensor.dim(axis);
  }
  Matrix<double> values(rows, tensor.rank() == 0 ? 1 : tensor.dim(-1));
  tensor.read_into(values.data());
  if constexpr (std::is_same_v<T, double>) {
    return values;
  } else {
    return values.cast<T>();
  }
}

template <class T>
void store(const Matrix<T>& matrix, const Tensor& tensor) {
  const Matrix<double>& values = matrix.template cast<double>();
  tensor.assign(std::span<const double>(values.data(), values.size()));
}

// tensor[b, h]
inline Tensor head_of(const Tensor& tensor, int64_t b, int64_t h) {
  return tensor.select(0, b).select(0, h);
}

// `function` applied to each element.
template <class T, class Function>
Matrix<T> each(Matrix<T> x, Function function) {
  for (Index i = 0; i < x.size(); ++i) {
    x.data()[i] = function(x.data()[i]);
  }
  return x;
}

// Each row of `x` times its own entry of `factors`.
template <class T>
Matrix<T> scale_rows(Matrix<T> x, const Matrix<T>& factors) {
  for (Index i = 0; i < x.rows(); ++i) {
    x.row(i) *= factors(i, 0);
  }
  return x;
}

template <class T>
Matrix<T> reciprocal(const Matrix<T>& x) {
  return each(x, [](const T& value) { return T(1 / value); });
}

}  // namespace attncheck::reference
