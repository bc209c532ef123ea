#include "optimized/cuda/variants.h"

namespace attncheck::cuda {
namespace {

Normalize normalization(const std::string& word) {
  if (word == "guard") {
    return Normalize::guard;
  }
  return word == "epsilon" ? Normalize::epsilon : Normalize::none;
}

}  // namespace

Linear linear_of(const Call& call) {
  const Params& params = call.params;
  const DeviceTensor& q = call.inputs["q"];
  const DeviceTensor& v = call.inputs["v"];
  const int64_t heads = q.shape[1];
  const int64_t depth = q.shape[3];
  const float offset = real(params, "offset");
  return {.q = as_heads(q),
          .k = as_heads(call.inputs["k"]),
          .v = as_heads(v),
          .out = as_heads(call.outputs["out"]),
          .state_s = as_grid(call.inputs.array("state_s"), heads, depth, v.shape[3]),
          .state_z = as_grid(call.inputs.array("state_z"), heads, 1, depth),
          .final_s = as_heads(call.outputs["final_s"]),
          .final_z = as_grid(call.outputs.array("final_z"), heads, 1, depth),
          .batch = q.shape[0],
          .heads = heads,
          .queries = q.shape[2],
          .keys = q.shape[2],
          .depth = depth,
          .value_depth = v.shape[3],
          .features = {.elu1 = params.word("feature_map") == "elu1",
                       .offset = offset,
                       .offset_rest = static_cast<float>(params.real("offset") - offset)},
          .scale = real(params, "scale"),
          .causal = params.flag("causal"),
          .normalize = normalization(params.word("normalize")),
          .epsilon = real(params, "epsilon")};
}

void linear(const Call& call) {
  call.steps.attend_linearly(linear_of(call));
}

}  // namespace attncheck::cuda
