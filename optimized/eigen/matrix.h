// Matrices, and the operations on them that are compiled once for the whole back end.
//
// Eigen's rounding depends on a matrix's size and alignment. Kernels therefore copy each batch
// item into matrices of its own, which makes it independent of strides and of its neighbours.
#pragma once

#include <Eigen/Core>

#include "core/tensor.h"

namespace attncheck::eigen {

using Eigen::Index;

template <class T>
using Matrix = Eigen::Array<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
template <class T>
using Column = Eigen::Array<T, Eigen::Dynamic, 1>;
using Flags = Matrix<bool>;
// A matrix, or some of its rows, without a copy.
template <class T>
using View = Eigen::Ref<const Matrix<T>>;

// Queries are taken this many at a time, so memory grows with the keys and not with their square.
inline constexpr Index kQueryBlock = 128;

template <class T>
struct Ops {
  // The last axis gives the columns, and all the others the rows.
  static Matrix<T> read(const Tensor& tensor);
  static void write(const Matrix<T>& matrix, const Tensor& tensor);

  static Matrix<T> product(const View<T>& a, const View<T>& b);
  // x·weightᵀ
  static Matrix<T> project(const View<T>& x, const View<T>& weight);
  // weights·values over the visible pairs. The other weights must be 0.
  static Matrix<T> visible_product(const Matrix<T>& weights, const Flags& visible,
                                   const View<T>& values);
  // x where `visible`, and `hidden` elsewhere.
  static Matrix<T> where(const Flags& visible, Matrix<T> x, T hidden);

  static Column<T> row_sums(const Matrix<T>& x);
  static Matrix<T> divide_rows(Matrix<T> x, const Column<T>& divisors);
  static Matrix<T> subtract_from_rows(Matrix<T> x, const Column<T>& amounts);
  static Matrix<T> add_to_rows(const Matrix<T>& x, const Matrix<T>& row);

  static Matrix<T> exp(Matrix<T> x);
  static Matrix<T> elu1(const Matrix<T>& x);
  static Matrix<T> sigmoid(const Matrix<T>& x);
  static Matrix<T> softmax_rows(const Matrix<T>& x);
  static Matrix<T> divide_by_rms(const Matrix<T>& x, double epsilon);
};

// True where column - row is from `lowest` to `highest`.
Flags band(Index rows, Index columns, Index lowest, Index highest);

}  // namespace attncheck::eigen
