// The variants that are a single step.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "optimized/cuda/variants.h"

namespace attncheck::cuda {
namespace {

int64_t window(const Params& params, std::string_view name) {
  return std::min(params.optional_integer(name).value_or(kNoWindow), kNoWindow);
}

float real(const Params& params, std::string_view name) {
  return static_cast<float>(params.real(name));
}

Normalize normalization(const std::string& word) {
  if (word == "guard") {
    return Normalize::guard;
  }
  return word == "epsilon" ? Normalize::epsilon : Normalize::none;
}

}  // namespace

Attention attention_of(const Call& call) {
  const Params& params = call.params;
  const DeviceTensor& q = call.inputs["q"];
  const DeviceTensor& v = call.inputs["v"];
  return {.q = as_heads(q),
          .k = as_heads(call.inputs["k"]),
          .v = as_heads(v),
          .out = as_heads(call.outputs["out"]),
          .lse = call.outputs.array("lse"),
          .batch = q.shape[0],
          .kv_heads = v.shape[1],
          .group = q.shape[1] / v.shape[1],
          .queries = q.shape[2],
          .keys = v.shape[2],
          .depth = q.shape[3],
          .value_depth = v.shape[3],
          .mask = per_score(call.inputs["mask"]),
          .bias = per_score(call.inputs["bias"]),
          .key_counts = call.inputs.array("kv_len"),
          .sinks = call.inputs.array("sinks"),
          .slopes = call.inputs.array("alibi_slopes"),
          .window_left = window(params, "window_left"),
          .window_right = params.flag("causal") ? 0 : window(params, "window_right"),
          .bottom_right = params.word("align") == "bottom_right",
          .scale = real(params, "scale"),
          .softcap = real(params, "softcap"),
          .lse_unit = params.word("lse_base") == "e" ? 1 : std::numbers::log2e_v<float>,
          .lse_empty = params.word("lse_empty") == "inf" ? INFINITY : -INFINITY};
}

void softmax(const Call& call) {
  call.steps.attend(attention_of(call));
}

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

void rmsnorm(const Call& call) {
  call.steps.rms_norm(call.inputs["x"], call.inputs.array("weight"), call.params.real("epsilon"),
                      call.outputs.array("out"));
}

}  // namespace attncheck::cuda
