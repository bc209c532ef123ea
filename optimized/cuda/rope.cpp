#include "optimized/cuda/variants.h"

namespace attncheck::cuda {

void rope(const Call& call) {
  const DeviceTensor& x = call.inputs["x"];
  call.steps.launch(Rope{.x = as_heads(x),
                         .out = as_heads(call.outputs["out"]),
                         .positions = call.inputs.array("positions"),
                         .batch = x.shape[0],
                         .heads = x.shape[1],
                         .length = x.shape[2],
                         .depth = x.shape[3],
                         .rotary = call.params.integer("rotary_dim"),
                         .position_offset = call.params.integer("position_offset"),
                         .base = call.params.real("base"),
                         .interleaved = call.params.flag("interleaved")});
}

}  // namespace attncheck::cuda
