#include "optimized/cuda/variants.h"

namespace attncheck::cuda {

void gated_delta(const Call& call) {
  const Steps& steps = call.steps;
  const Shape& k = call.inputs["k"].shape;
  const DeviceTensor& v = call.inputs["v"];
  const bool corrects = !call.inputs["beta"].shape.empty();
  const int64_t group = call.inputs["q"].shape[1] / k[1];
  GatedDelta p{.q = call.inputs.array("q"),
               .k = call.inputs.array("k"),
               .v = v.array,
               .log_decay = call.inputs.array("log_decay"),
               .beta = call.inputs.array("beta"),
               .state_s = call.inputs.array("state_s"),
               .out = call.outputs.array("out"),
               .final_s = call.outputs.array("final_s"),
               .heads = k[0] * k[1],
               .group = group,
               .readers = group + (corrects ? 1 : 0),
               .length = k[2],
               .chunks = ceil_div(k[2], kTile),
               .depth = k[3],
               .value_depth = v.shape[3],
               .gates = call.inputs["log_decay"].shape.size() == 4 ? k[3] : 1,
               .scale = static_cast<float>(call.params.real("scale"))};
  const int64_t factor_count = p.heads * p.length * p.gates;
  const DeviceTensor decays = steps.f32_room({factor_count});
  const DeviceTensor from_start = steps.f32_room({factor_count});
  const DeviceTensor to_end = steps.f32_room({factor_count});
  const DeviceTensor weights = steps.f32_room({p.heads, p.readers, p.length, kTile});
  const DeviceTensor updates = corrects ? steps.f32_room(v.shape) : v;
  const DeviceTensor states = steps.f32_room({p.heads, p.chunks + 1, p.depth, p.value_depth});
  p.decays = decays.array;
  p.from_start = from_start.array;
  p.to_end = to_end.array;
  p.weights = weights.array;
  p.updates = updates.array;
  p.states = states.array;
  steps.launch(p);
}

}  // namespace attncheck::cuda
