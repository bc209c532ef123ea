// The layers that work on each token by itself.
#pragma once

#include "optimized/common/operands.h"
#include "optimized/eigen/matrix.h"

namespace attncheck::eigen {

template <class T>
Matrix<T> rmsnorm(const Matrix<T>& x, const Tensor& weight, double epsilon);

template <class T>
Matrix<T> swiglu(const Matrix<T>& x, const Scope& weights);

template <class T, class Layer>
void for_each_item(const Problem& problem, const TensorMap& outputs, const Layer& layer) {
  const Tensor& x = problem.input("x");
  const Tensor& out = outputs.at("out");
  if (x.rank() < 3) {
    Ops<T>::write(layer(Ops<T>::read(x)), out);
    return;
  }
  for (Index b = 0; b < x.dim(0); ++b) {
    Ops<T>::write(layer(Ops<T>::read(x.select(0, b))), out.select(0, b));
  }
}

}  // namespace attncheck::eigen
