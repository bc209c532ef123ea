#pragma once

#include "reference/formulas/common.h"

namespace attncheck::reference {

template <class T>
Matrix<T> feed_forward(const Arithmetic<T>& m, const Matrix<T>& x, const Weights<T>& weights) {
  const auto silu = [](const T& value) { return T(value * sigmoid(value)); };
  const Matrix<T> gate = m.step(each(project(m, x, weights["gate_proj.weight"]), silu));
  const Matrix<T> up = project(m, x, weights["up_proj.weight"]);
  return project(m, m.step(gate.cwiseProduct(up)), weights["down_proj.weight"]);
}

template <class T>
void swiglu(const Arithmetic<T>& m, const Problem& problem, const TensorMap& outputs) {
  const Weights<T> tensors{problem};
  store(feed_forward(m, tensors["x"], tensors), outputs.at("out"));
}

}  // namespace attncheck::reference
