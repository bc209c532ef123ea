#include "optimized/eigen/matrix.h"

#include <algorithm>
#include <cmath>

namespace attncheck::eigen {

template <class T>
Matrix<T> Ops<T>::read(const Tensor& tensor) {
  Matrix<T> matrix(tensor.size() / tensor.dim(-1), tensor.dim(-1));
  tensor.read_into(matrix.data());
  return matrix;
}

template <class T>
void Ops<T>::write(const Matrix<T>& matrix, const Tensor& tensor) {
  tensor.assign(std::span<const T>(matrix.data(), matrix.size()));
}

template <class T>
Matrix<T> Ops<T>::product(const View<T>& a, const View<T>& b) {
  Matrix<T> result(a.rows(), b.cols());
  result.matrix().noalias() = a.matrix() * b.matrix();
  return result;
}

template <class T>
Matrix<T> Ops<T>::project(const View<T>& x, const View<T>& weight) {
  Matrix<T> result(x.rows(), weight.rows());
  result.matrix().noalias() = x.matrix() * weight.matrix().transpose();
  return result;
}

// 0 times NaN is NaN, so values that are not finite stay out of the product and are added after
// it, to the rows that see them. The other rows get the same bits as without them.
template <class T>
Matrix<T> Ops<T>::visible_product(const Matrix<T>& weights, const Flags& visible,
                                  const View<T>& values) {
  // Adding 0 clears the sign that a hidden value can leave on a zero.
  if ((values * T{0}).sum() == 0) {
    return product(weights, values) + T{0};
  }
  const Flags finite = values.isFinite();
  Matrix<T> result = product(weights, where(finite, values, 0)) + T{0};
  for (Index key = 0; key < values.rows(); ++key) {
    for (Index channel = 0; channel < values.cols(); ++channel) {
      if (!finite(key, channel)) {
        result.col(channel) +=
            visible.col(key).select(weights.col(key) * values(key, channel), T{0});
      }
    }
  }
  return result;
}

// Eigen does not vectorize `select`, nor `colwise` on rows that lie one after another.
template <class T>
Matrix<T> Ops<T>::where(const Flags& visible, Matrix<T> x, T hidden) {
  const auto* shown = reinterpret_cast<const uint8_t*>(visible.data());
  T* values = x.data();
  const Index count = x.size();
#pragma omp simd
  for (Index i = 0; i < count; ++i) {
    const T value = values[i];
    values[i] = shown[i] != 0 ? value : hidden;
  }
  return x;
}

template <class T>
Column<T> Ops<T>::row_sums(const Matrix<T>& x) {
  return x.rowwise().sum();
}

template <class T>
Matrix<T> Ops<T>::divide_rows(Matrix<T> x, const Column<T>& divisors) {
  for (Index row = 0; row < x.rows(); ++row) {
    x.row(row) /= divisors(row);
  }
  return x;
}

template <class T>
Matrix<T> Ops<T>::subtract_from_rows(Matrix<T> x, const Column<T>& amounts) {
  for (Index row = 0; row < x.rows(); ++row) {
    x.row(row) -= amounts(row);
  }
  return x;
}

template <class T>
Matrix<T> Ops<T>::add_to_rows(const Matrix<T>& x, const Matrix<T>& row) {
  return x.rowwise() + row.row(0);
}

// Eigen's vectorized exp clamps its argument, so that of -inf is not 0.
template <class T>
Matrix<T> Ops<T>::exp(Matrix<T> x) {
  x = x.unaryExpr([](T value) { return std::exp(value); });
  return x;
}

template <class T>
Matrix<T> Ops<T>::elu1(const Matrix<T>& x) {
  return (x > 0).select(x + 1, exp(x));
}

template <class T>
Matrix<T> Ops<T>::sigmoid(const Matrix<T>& x) {
  return (1 + exp(-x)).inverse();
}

template <class T>
Matrix<T> Ops<T>::softmax_rows(const Matrix<T>& x) {
  const Column<T> highest = x.rowwise().maxCoeff();
  const Matrix<T> weights = exp(subtract_from_rows(x, highest));
  return divide_rows(weights, row_sums(weights));
}

template <class T>
Matrix<T> Ops<T>::divide_by_rms(const Matrix<T>& x, double epsilon) {
  const Column<T> mean_squares = row_sums(x.square()) / static_cast<T>(x.cols());
  return divide_rows(x, (mean_squares + static_cast<T>(epsilon)).sqrt());
}

template struct Ops<float>;
template struct Ops<double>;

Flags band(Index rows, Index columns, Index lowest, Index highest) {
  Flags inside = Flags::Constant(rows, columns, false);
  for (Index row = 0; row < rows; ++row) {
    const Index begin = std::clamp<Index>(row + lowest, 0, columns);
    const Index end = std::clamp<Index>(row + highest + 1, begin, columns);
    inside.row(row).segment(begin, end - begin).setConstant(true);
  }
  return inside;
}

}  // namespace attncheck::eigen
