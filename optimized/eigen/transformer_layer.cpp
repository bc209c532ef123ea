#include "optimized/eigen/feed_forward.h"
#include "optimized/eigen/hybrid.h"
#include "optimized/eigen/kernels.h"

namespace attncheck::eigen {
namespace {

template <class T>
void run_transformer_layer(const Problem& problem, const TensorMap& outputs) {
  const Scope weights(problem);
  const Hybrid<T> attention(weights.nested("attention"), problem.params);
  const auto layer = [&](const Matrix<T>& x, std::vector<HeadContext<T>>& contexts) -> Matrix<T> {
    const Matrix<T> h =
        x + attention(rmsnorm(x, weights["attn_norm.weight"], kRmsEpsilon), contexts);
    return h + swiglu(rmsnorm(h, weights["ffn_norm.weight"], kRmsEpsilon), weights.nested("ffn"));
  };
  run_in_context<T>(problem, outputs, attention, layer);
}

}  // namespace

Kernel transformer_layer_kernel() {
  return by_storage(run_transformer_layer<float>, run_transformer_layer<double>);
}

}  // namespace attncheck::eigen
