#pragma once

#include "optimized/common/operands.h"
#include "optimized/eigen/linear.h"

namespace attncheck::eigen {

template <class T>
class Fractal {
 public:
  Fractal(const Scope& weights, const Params& params);

  // One for each level and head, in that order.
  std::vector<LinearState<T>> zero_states() const;

  // One sequence.
  Matrix<T> operator()(const Matrix<T>& x, std::vector<LinearState<T>>& states) const;
  Matrix<T> operator()(const Matrix<T>& x) const;

 private:
  Index heads_;
  Matrix<T> qkv_weight_;  // [C,3C]
  Matrix<T> qkv_bias_;
  Matrix<T> out_weight_;
  Matrix<T> out_bias_;
  Matrix<T> level_shares_;
  std::vector<double> level_offsets_;
};

}  // namespace attncheck::eigen
