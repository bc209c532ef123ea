#pragma once

#include "reference/formulas/common.h"

namespace attncheck::reference {

// x / √(mean(x²) + epsilon), row by row
template <class T>
Matrix<T> rms_normalize(const Arithmetic<T>& m, const Matrix<T>& x, const T& epsilon) {
  const Matrix<T> mean_square = m.step(m.row_sums(m.step(x.cwiseProduct(x))) / T(x.cols()));
  const auto inverse_root = [&](const T& value) { return T(1 / sqrt(value + epsilon)); };
  return m.step(scale_rows(x, m.step(each(mean_square, inverse_root))));
}

template <class T>
void rmsnorm(const Arithmetic<T>& m, const Problem& problem, const TensorMap& outputs) {
  const Weights<T> tensors{problem};
  const Matrix<T> unit = rms_normalize<T>(m, tensors["x"], problem.params.real("epsilon"));
  store(multiply_rows(m, unit, tensors["weight"]), outputs.at("out"));
}

}  // namespace attncheck::reference
