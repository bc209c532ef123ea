#include <algorithm>
#include <cmath>
#include <numbers>

#include "optimized/cuda/variants.h"

namespace attncheck::cuda {
namespace {

int64_t window(const Params& params, std::string_view name) {
  return std::min(params.optional_integer(name).value_or(kNoWindow), kNoWindow);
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

}  // namespace attncheck::cuda
