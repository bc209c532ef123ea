#include "optimized/cuda/variants.h"

namespace attncheck::cuda {

void run_swiglu(const Layer& layer) {
  const Steps& steps = layer.call.steps;
  Shape hidden_shape = layer.x.shape;
  hidden_shape.back() = layer.weights["gate_proj.weight"].shape[0];
  const DeviceTensor gate = steps.f32_room(hidden_shape);
  const DeviceTensor up = steps.f32_room(hidden_shape);
  const DeviceTensor hidden = steps.operand_room(hidden_shape);
  steps.project(layer.x, layer.weights.array("gate_proj.weight"), gate);
  steps.project(layer.x, layer.weights.array("up_proj.weight"), up);
  steps.launch(SiluProduct{gate.array, up.array, hidden.array, hidden.array.size});
  steps.project(hidden, layer.weights.array("down_proj.weight"), layer.out,
                {.residual = layer.residual});
}

void swiglu(const Call& call) {
  run_swiglu(whole(call));
}

}  // namespace attncheck::cuda
