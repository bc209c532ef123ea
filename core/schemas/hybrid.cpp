#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

void declare_hybrid(Binder& binder) {
  binder.input("x", {"B", "L", "C"});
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
  const Names past = {"B", "H", "P", "D"};
  const bool has_keys = binder.optional("past_k", past, TensorRole::activation) != nullptr;
  const bool has_values = binder.optional("past_v", past, TensorRole::activation) != nullptr;
  if (has_keys != has_values) {
    refuse("expected both of 'past_k' and 'past_v' or neither, found only '{}'",
           has_keys ? "past_k" : "past_v");
  }
  if (!has_keys) {
    binder.define("P", 0);
  }
  binder.define("P+L", binder.dim("P") + binder.dim("L"));
  binder.optional_broadcast("mask", {"B", "H", "L", "P+L"}, TensorRole::mask);
  binder.output("out", {"B", "L", "C"});
  binder.output("present_k", {"B", "H", "P+L", "D"});
  binder.output("present_v", {"B", "H", "P+L", "D"});
}

Variant hybrid() {
  const Params causal = Params::parse(R"({"causal": true, "linear_scope": "visible"})");
  return {.name = "hybrid",
          .summary = "a learned blend of softmax and linear attention, with RoPE",
          .params = {{"causal", Kind::flag, "true"},
                     {"softcap", Kind::non_negative, "0"},
                     {"rope_base", Kind::positive, "10000"},
                     {"linear_scope", Kind::word, R"("visible")", {"visible", "all"}}},
          .declare = declare_hybrid,
          .dims = {"B", "L", "P", "C", "H", "D"},
          .claims = {{"causality", causal},
                     {"state-carry", causal},
                     {"hidden-keys", Params::parse(R"({"linear_scope": "visible"})")},
                     {"hidden-nan", causal},
                     {"unused-nan", Params::parse(R"({"linear_scope": "visible"})")},
                     {"hidden-bits", causal}}};
}

}  // namespace attncheck::schemas
