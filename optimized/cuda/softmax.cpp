#include <algorithm>
#include <cmath>
#include <numbers>

#include "optimized/cuda/variants.h"

namespace attncheck::cuda {
namespace {

int64_t window(const Params& params, std::string_view name) {
  return std::min(params.optional_integer(name).value_or(kNoWindow), kNoWindow);
}

Descale descale_named(const Call& call, const std::string& name) {
  const DeviceTensor& descale = call.inputs[name];
  if (descale.array.data == nullptr) {
    return {};
  }
  return {descale.array, DescaleLayout::of(call.params, descale.shape)};
}

}  // namespace

Attention attention_of(const Call& call) {
  const Params& params = call.params;
  const DeviceTensor& q = call.inputs["q"];
  // A latent cache's values are the first channels of its keys.
  const std::string values = call.inputs["v"].shape.empty() ? "k" : "v";
  const DeviceTensor& v = call.inputs[values];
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
          .value_depth = call.outputs["out"].shape[3],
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
          .lse_empty = params.word("lse_empty") == "inf" ? INFINITY : -INFINITY,
          .k_descale = descale_named(call, "k_descale"),
          .v_descale = descale_named(call, values + "_descale")};
}

void softmax(const Call& call) {
  call.steps.attend(attention_of(call));
}

}  // namespace attncheck::cuda
