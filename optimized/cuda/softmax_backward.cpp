#include "optimized/cuda/variants.h"

namespace attncheck::cuda {

void softmax_backward(const Call& call) {
  const DeviceTensor means = call.steps.f32_room(call.outputs["lse"].shape);
  const DeviceTensor slope_terms = call.steps.f32_room(means.shape);
  call.steps.launch(AttentionGradients{.forward = attention_of(call),
                                       .grad_out = call.inputs.array("grad_out"),
                                       .means = means.array,
                                       .slope_terms = slope_terms.array,
                                       .grad_q = call.outputs.array("grad.q"),
                                       .grad_k = call.outputs.array("grad.k"),
                                       .grad_v = call.outputs.array("grad.v"),
                                       .grad_bias = call.outputs.array("grad.bias"),
                                       .grad_sinks = call.outputs.array("grad.sinks"),
                                       .grad_slopes = call.outputs.array("grad.alibi_slopes")});
}

}  // namespace attncheck::cuda
