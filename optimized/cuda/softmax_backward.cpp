#include "optimized/cuda/variants.h"

namespace attncheck::cuda {

void softmax_backward(const Call& call) {
  const int64_t rows = call.outputs.array("lse").size;
  const DeviceTensor figures = call.steps.f32_room({rows, sizeof(RowFigures) / sizeof(float)});
  const DeviceTensor slope_terms = call.steps.f32_room({rows});
  call.steps.launch(AttentionGradients{.forward = attention_of(call),
                                       .grad_out = call.inputs.array("grad_out"),
                                       .figures = figures.array,
                                       .slope_terms = slope_terms.array,
                                       .grad_q = call.outputs.array("grad.q"),
                                       .grad_k = call.outputs.array("grad.k"),
                                       .grad_v = call.outputs.array("grad.v"),
                                       .grad_bias = call.outputs.array("grad.bias"),
                                       .grad_sinks = call.outputs.array("grad.sinks"),
                                       .grad_slopes = call.outputs.array("grad.alibi_slopes")});
}

}  // namespace attncheck::cuda
