// The layers that work on each token by itself.
#pragma once

#include "optimized/common/operands.h"
#include "optimized/eigen/matrix.h"

namespace attncheck::eigen {

template <class T>
Matrix<T> rmsnorm(const Matrix<T>& x, const Tensor& weight, double epsilon);

template <class T>
Matrix<T> swiglu(const Matrix<T>& x, const Scope& weights);

}  // namespace attncheck::eigen
