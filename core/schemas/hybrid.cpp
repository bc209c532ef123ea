#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

void declare_hybrid(Binder& binder) {
  binder.input("x");
  declare_hybrid_weights(binder, "");
  declare_hybrid_context(binder);
}

}  // namespace

void declare_hybrid_weights(Binder& binder, const std::string& prefix) {
  for (const char* projection : {"q_proj", "k_proj", "v_proj", "o_proj"}) {
    binder.weight(prefix + projection + ".weight", {"C", "C"});
  }
  binder.weight(prefix + "alpha_router.0.weight", {"H", "C"});
  binder.weight(prefix + "alpha_router.0.bias", {"H"});
  binder.ignore_prefix(prefix + "rope.");
  binder.require_divides("H", "C");
  binder.define("D", binder.dim("C") / binder.dim("H"));
  if (binder.dim("D") % 2 != 0) {
    refuse("RoPE needs an even head size, found D = C/H = {}", binder.dim("D"));
  }
}

void declare_hybrid_context(Binder& binder) {
  const bool has_keys = binder.optional("past_k") != nullptr;
  const bool has_values = binder.optional("past_v") != nullptr;
  if (has_keys != has_values) {
    refuse("expected both of 'past_k' and 'past_v' or neither, found only '{}'",
           has_keys ? "past_k" : "past_v");
  }
  if (!has_keys) {
    binder.define("P", 0);
  }
  binder.define("P+L", binder.dim("P") + binder.dim("L"));
  binder.optional_broadcast("mask");
  binder.output("out");
  binder.output("present_k");
  binder.output("present_v");
}

Variant hybrid() {
  const Names past = {"B", "H", "P", "D"};
  const Names present = {"B", "H", "P+L", "D"};
  const Params if_causal = Params::parse(R"({"causal": true, "linear_scope": "visible"})");
  return {.name = "hybrid",
          .summary = "a learned blend of softmax and linear attention, with RoPE",
          .params = {causal_param("true"),
                     {"softcap", Kind::non_negative, "0"},
                     {"rope_base", Kind::positive, "10000"},
                     {"linear_scope", Kind::word, R"("visible")", {"visible", "all"}}},
          .dims = {{"B", Counts::batch_items, {independent}},
                   {"L", Counts::tokens, {causal, attended}},
                   {"P", Counts::past_tokens, {attended}},
                   {"P+L", Counts::tokens, {derived}},
                   {"C", Counts::channels},
                   {"H", Counts::heads},
                   {"D", Counts::channels}},
          .inputs = {hidden_states({"B", "L", "C"}),
                     {"past_k", past},
                     {"past_v", past, TensorRole::activation, {TensorTrait::values}},
                     {"mask", {"B", "H", "L", "P+L"}, TensorRole::mask}},
          .outputs = {result({"B", "L", "C"}),
                      {.name = "present_k", .axes = present, .feeds = "past_k"},
                      {.name = "present_v", .axes = present, .feeds = "past_v"}},
          .has_weights = true,
          .declare = declare_hybrid,
          .claims = {{"causality", if_causal},
                     {"state-carry", if_causal},
                     {"hidden-keys", Params::parse(R"({"linear_scope": "visible"})")},
                     {"hidden-nan", if_causal},
                     {"unused-nan", Params::parse(R"({"linear_scope": "visible"})")},
                     {"hidden-bits", if_causal}}};
}

}  // namespace attncheck::schemas
