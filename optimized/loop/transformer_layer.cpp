#include "optimized/loop/feed_forward.h"
#include "optimized/loop/hybrid.h"
#include "optimized/loop/kernels.h"

namespace attncheck::loop {
namespace {

template <class T>
void run_transformer_layer(const Problem& problem, const TensorMap& outputs) {
  const Scope weights(problem);
  const Hybrid<T> attention(weights.nested("attention"), problem.params);
  run_with_caches<T>(problem, outputs, [&](Grid<T> x, std::vector<HeadCache<T>>& caches) {
    x.add(attention(rmsnorm(x, weights["attn_norm.weight"], kRmsEpsilon), caches));
    x.add(swiglu(rmsnorm(x, weights["ffn_norm.weight"], kRmsEpsilon), weights.nested("ffn")));
    return x;
  });
}

}  // namespace

Kernel transformer_layer_kernel() {
  return by_storage(run_transformer_layer<float>, run_transformer_layer<double>);
}

}  // namespace attncheck::loop
