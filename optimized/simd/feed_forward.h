// The layers that work on each token by itself.
#pragma once

#include <vector>

#include "optimized/common/operands.h"
#include "optimized/simd/projection.h"

namespace attncheck::simd {

class RowNorm {
 public:
  static RowNorm rms(const Tensor& weight, double epsilon);
  static RowNorm layer(const Scope& weights);

  void apply(Source x, int64_t rows, Target y) const;

 private:
  float epsilon_ = 0;
  std::vector<float> gains_;
  std::vector<float> shifts_;  // only in a layer norm
};

class Swiglu {
 public:
  explicit Swiglu(const Scope& weights);

  double work_per_row() const { return 3.0 * up_.inputs() * up_.outputs(); }
  // `y` may be `x`.
  void apply(Source x, int64_t rows, Target y) const;

 private:
  Projection gate_;
  Projection up_;
  Projection down_;
};

}  // namespace attncheck::simd
