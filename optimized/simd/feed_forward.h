// The layers that work on each token by itself.
#pragma once

#include <vector>

#include "optimized/common/operands.h"
#include "optimized/simd/projection.h"
#include "optimized/simd/rows.h"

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

template <class Layer>
void run_by_rows(const Problem& problem, const TensorMap& outputs, const Layer& layer,
                 double work_per_row) {
  const Tensor input = flattened(problem.input("x"));
  const Rows x = Rows::of(input);
  const Rows out = Rows::of(flattened(outputs.at("out")));
  for_each_row_block(x.count, work_per_row, [&](int64_t first, int64_t count) {
    const Buffer block = Buffer::uninitialized(count, x.width);
    layer.apply(x.slice(first, count).floats(block), count, block);
    out.slice(first, count).write(block);
  });
}

}  // namespace attncheck::simd
