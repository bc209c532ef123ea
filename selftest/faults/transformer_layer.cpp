#include "selftest/faults/kernels.h"
#include "selftest/faults/layers.h"

namespace attncheck::faults {
namespace {

using enum Fault;

Matrix transformer_layer(const Matrix& x, const Module& module, const Params& params,
                         std::vector<HybridContext>& contexts) {
  const Quirks& quirks = module.quirks;
  const auto norm = [&](const Matrix& rows, const char* weight) {
    const float epsilon = quirks.has(norm_epsilon_too_large) ? 1e-5F : 1e-6F;
    return scale_channels(unit_rms(rows, epsilon, quirks), module.weight(weight), quirks);
  };
  const Matrix attended =
      hybrid(norm(x, "attn_norm.weight"), module.child("attention"), params, contexts);
  const Matrix h = plus(x, attended, quirks);
  const Matrix normed =
      norm(quirks.has(feed_forward_in_parallel) ? x : h,
           quirks.has(norm_weight_shared) ? "attn_norm.weight" : "ffn_norm.weight");
  return plus(h, swiglu(normed, module.child("ffn")), quirks);
}

}  // namespace

void run_transformer_layer(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  run_with_context(transformer_layer, problem, outputs, quirks);
}

}  // namespace attncheck::faults
