// The tensors and parameters that several variants have.
#include "core/schemas/schemas.h"

namespace attncheck::schemas {

TensorSchema queries(Names axes) {
  return {.name = "q",
          .axes = std::move(axes),
          .traits = {follows_layout},
          .other_names = {"query", "queries", "query_states"},
          .other_gradient_names = {"dq", "grad_q", "q.grad"}};
}

TensorSchema keys(Names axes, std::vector<TensorTrait> traits) {
  traits.push_back(follows_layout);
  return {.name = "k",
          .axes = std::move(axes),
          .traits = std::move(traits),
          .other_names = {"key", "keys", "key_states"},
          .other_gradient_names = {"dk", "grad_k", "k.grad"}};
}

TensorSchema values(Names axes) {
  return {.name = "v",
          .axes = std::move(axes),
          .traits = {follows_layout, TensorTrait::values},
          .other_names = {"value", "values", "value_states"},
          .other_gradient_names = {"dv", "grad_v", "v.grad"}};
}

TensorSchema hidden_states(Names axes, std::vector<TensorTrait> traits) {
  return {.name = "x",
          .axes = std::move(axes),
          .traits = std::move(traits),
          .other_names = {"hidden_states"}};
}

TensorSchema result(Names axes, std::vector<TensorTrait> traits) {
  return {.name = "out",
          .axes = std::move(axes),
          .traits = std::move(traits),
          .other_names = {"o", "output", "attn_output"},
          .other_gradient_names = {"do", "dout", "grad_output"}};
}

TensorSchema sequence_offsets() {
  return {.name = "cu_seqlens",
          .axes = {"N+1"},
          .role = TensorRole::index,
          .other_names = {"cu_seqlens_q"}};
}

TensorSchema final_state(std::string name, Names axes, std::string feeds) {
  return {.name = std::move(name),
          .axes = std::move(axes),
          .role = TensorRole::wide,
          .feeds = std::move(feeds)};
}

ParamSpec causal_param(std::string default_value) {
  return {.name = "causal",
          .kind = Kind::flag,
          .default_value = std::move(default_value),
          .other_names = {"is_causal"}};
}

ParamSpec scale_param(std::string default_value) {
  return {.name = "scale",
          .kind = Kind::real,
          .default_value = std::move(default_value),
          .other_names = {"sm_scale", "softmax_scale"}};
}

}  // namespace attncheck::schemas
