#include "optimized/simd/feed_forward.h"

#include "optimized/common/options.h"

namespace attncheck::simd {

RowNorm RowNorm::rms(const Tensor& weight, double epsilon) {
  RowNorm norm;
  norm.epsilon_ = static_cast<float>(epsilon);
  norm.gains_ = weight.values<float>();
  return norm;
}

RowNorm RowNorm::layer(const Scope& weights) {
  RowNorm norm = rms(weights["weight"], kLayerNormEpsilon);
  norm.shifts_ = weights["bias"].values<float>();
  return norm;
}

void RowNorm::apply(Source x, int64_t rows, Target y) const {
  const bool layer = !shifts_.empty();
  normalize_rows({epsilon_, layer, gains_.data(), layer ? shifts_.data() : nullptr}, x, rows,
                 std::ssize(gains_), y);
}

Swiglu::Swiglu(const Scope& weights)
    : gate_(weights["gate_proj.weight"]),
      up_(weights["up_proj.weight"]),
      down_(weights["down_proj.weight"]) {}

void Swiglu::apply(Source x, int64_t rows, Target y) const {
  const Buffer gate = Buffer::uninitialized(rows, up_.outputs());
  const Buffer up = Buffer::uninitialized(rows, up_.outputs());
  gate_.apply(x, rows, gate);
  up_.apply(x, rows, up);
  gate_by_silu(gate.data(), rows * gate.stride(), up.data());
  down_.apply(up, rows, y);
}

}  // namespace attncheck::simd
