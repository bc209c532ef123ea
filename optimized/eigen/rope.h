#pragma once

#include <vector>

#include "optimized/common/options.h"
#include "optimized/eigen/matrix.h"

namespace attncheck::eigen {

// The rotation of a run of tokens, as tables that all heads share.
template <class T>
class Rotation {
 public:
  // Without `positions` the tokens stand at 0..length-1.
  Rotation(const RopeOptions& options, Index length, const std::vector<double>& positions = {});

  Matrix<T> operator()(Matrix<T> x) const;

 private:
  bool interleaved_;
  Matrix<T> cosines_;
  Matrix<T> sines_;
};

}  // namespace attncheck::eigen
