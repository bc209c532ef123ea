#pragma once

#include "optimized/common/options.h"
#include "optimized/eigen/matrix.h"

namespace attncheck::eigen {

// One head's state as the matrix [S z]: z is the state of a channel of `v` that is always 1.
template <class T>
class LinearState {
 public:
  LinearState(Index key_width, Index value_width);

  // `head` indexes the leading axes of the tensors. A null tensor leaves zeros.
  void read(const Tensor* s, const Tensor* z, const Shape& head);
  void write(const Tensor& s, const Tensor& z, const Shape& head) const;

  // Linear attention on the next tokens, which the state takes in.
  Matrix<T> attend(const LinearOptions& options, const Matrix<T>& q, const Matrix<T>& k,
                   const Matrix<T>& v);

 private:
  Matrix<T> sums_;
};

}  // namespace attncheck::eigen
