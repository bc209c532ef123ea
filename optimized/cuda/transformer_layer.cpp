#include "optimized/cuda/variants.h"

namespace attncheck::cuda {

void transformer_layer(const Call& call) {
  constexpr double kNormEpsilon = 1e-6;
  const Steps& steps = call.steps;
  const DeviceTensor& x = call.inputs["x"];
  const DeviceTensor normed = steps.operand_room(x.shape);
  const DeviceTensor h = steps.f32_room(x.shape);
  steps.rms_norm(x, call.inputs.array("attn_norm.weight"), kNormEpsilon, normed.array);
  run_hybrid({call, call.inputs.under("attention."), normed, h, x.array});
  steps.rms_norm(h, call.inputs.array("ffn_norm.weight"), kNormEpsilon, normed.array);
  run_swiglu({call, call.inputs.under("ffn."), normed, call.outputs["out"], h.array});
}

}  // namespace attncheck::cuda
