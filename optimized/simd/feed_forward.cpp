#include "optimized/simd/feed_forward.h"

#include "optimized/common/options.h"
#include "optimized/simd/kernels.h"

namespace attncheck::simd {
namespace {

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

}  // namespace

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

void run_rmsnorm(const Problem& problem, const TensorMap& outputs) {
  const RowNorm norm = RowNorm::rms(problem.input("weight"), problem.params.real("epsilon"));
  run_by_rows(problem, outputs, norm, problem.dim("C"));
}

void run_swiglu(const Problem& problem, const TensorMap& outputs) {
  const Swiglu layer{Scope(problem)};
  run_by_rows(problem, outputs, layer, layer.work_per_row());
}

}  // namespace attncheck::simd
