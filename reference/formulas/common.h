// What several formulas use. Throughout, `m` is the arithmetic: m.product(a, b) is a·b, and
// m.round(role, x) and m.step(x) are x.
#pragma once

#include <algorithm>
#include <string>
#include <type_traits>

#include "core/problem.h"
#include "reference/arithmetic.h"

namespace attncheck::reference {

// A problem's tensors under a prefix, so that one layer can nest in another.
template <class T>
struct Weights {
  const Problem& problem;
  std::string prefix = {};

  bool has(const std::string& name) const { return problem.find(prefix + name) != nullptr; }
  Matrix<T> operator[](const std::string& name) const {
    return load<T>(problem.input(prefix + name));
  }
  Weights under(const std::string& more) const { return {problem, prefix + more}; }
};

// 1/denominator in the scalar's own precision, which a literal such as 1e-6 would not have.
template <class T>
T one_over(double denominator) {
  return T(1) / T(denominator);
}

template <class T>
T elu1(const T& x) {
  return x > 0 ? T(x + 1) : T(exp(x));
}

template <class T>
T sigmoid(const T& x) {
  return 1 / (1 + exp(-x));
}

// x, where the result does not depend on it and so no gradient needs to pass.
template <class T>
T as_constant(const T& x) {
  return x;
}

// x·Wᵀ
template <class T>
Matrix<T> project(const Arithmetic<T>& m, const Matrix<T>& x, const Matrix<T>& weight) {
  if constexpr (std::is_same_v<T, long double>) {
    // Transposing it would take as long as a few rows of the product.
    Matrix<T> sums(x.rows(), weight.rows());
    if (!multiply_in_pairs({x.rows(), x.cols(), weight.rows()}, x.data(), weight.data(),
                           Factor::transposed, sums.data())) {
      sums = x.lazyProduct(weight.transpose());
    }
    return sums;
  } else {
    return m.product(x, weight.transpose());
  }
}

template <class T>
Matrix<T> add_to_rows(const Arithmetic<T>& m, Matrix<T> x, const Matrix<T>& row) {
  for (Index i = 0; i < x.rows(); ++i) {
    x.row(i) += row.row(0);
  }
  return m.step(x);
}

template <class T>
Matrix<T> multiply_rows(const Arithmetic<T>& m, const Matrix<T>& x, const Matrix<T>& row) {
  return m.step(x.cwiseProduct(row.replicate(x.rows(), 1)));
}

// Σ w_ij·v_j over the visible j. The other weights are 0 already.
template <class T>
Matrix<T> sum_over_visible(const Arithmetic<T>& m, const Matrix<T>& w, const Mask& visible,
                           const Matrix<T>& v) {
  if (std::all_of(v.data(), v.data() + v.size(), [](const T& x) { return isfinite(x); })) {
    return m.product(w, v);
  }
  // 0·NaN is NaN, so values that are not finite are added apart, where they are visible.
  Matrix<T> out = m.product(w, each(v, [](const T& x) { return isfinite(x) ? x : T(0); }));
  for (Index j = 0; j < v.rows(); ++j) {
    for (Index c = 0; c < v.cols(); ++c) {
      const Index readers = isfinite(v(j, c)) ? 0 : w.rows();
      for (Index i = 0; i < readers; ++i) {
        out(i, c) += visible(i, j) ? T(w(i, j) * v(j, c)) : T(0);
      }
    }
  }
  return out;
}

}  // namespace attncheck::reference
