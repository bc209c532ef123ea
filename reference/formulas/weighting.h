// Sigmoid weights and dropout, for the softmax formula.
#pragma once

#include "reference/formulas/common.h"

namespace attncheck::reference {

// sigmoid(s_j) for the visible j, else 0
template <class T>
Matrix<T> sigmoid_weights(const Arithmetic<T>& m, const Matrix<T>& s, const Mask& visible) {
  Matrix<T> weights = Matrix<T>::Zero(s.rows(), s.cols());
  for (Index i = 0; i < s.rows(); ++i) {
    for (Index j = 0; j < s.cols(); ++j) {
      if (!visible(i, j)) {
        continue;
      }
      // exp(−|s|) cannot overflow, and neither can its derivative.
      const bool is_negative = s(i, j) < 0;
      const T small = exp(is_negative ? s(i, j) : T(-s(i, j)));
      weights(i, j) = (is_negative ? small : T(1)) / (1 + small);
    }
  }
  return m.step(weights);
}

// keep_j · p_j / (1 − rate). A dropped key is still read, so a NaN in it comes out.
template <class T>
Matrix<T> after_dropout(const Arithmetic<T>& m, Matrix<T> p, const Mask& keep, double rate) {
  const T gain = 1 / (1 - T(rate));
  for (Index i = 0; i < p.rows(); ++i) {
    for (Index j = 0; j < p.cols(); ++j) {
      p(i, j) = p(i, j) * (keep(i, j) ? gain : T(0));
    }
  }
  return m.step(p);
}

}  // namespace attncheck::reference
