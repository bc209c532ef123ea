#include <cmath>

#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

void declare_gated_delta(Binder& binder) {
  binder.input("q", {"B", "Hq", "L", "D"});
  binder.input("k", {"B", "H", "L", "D"});
  binder.input("v", {"B", "H", "L", "Dv"});
  binder.require_divides("H", "Hq");
  const bool per_channel = binder.has("log_decay") && binder.peek("log_decay").rank() > 3;
  binder.optional("log_decay", per_channel ? Names{"B", "H", "L", "D"} : Names{"B", "H", "L"},
                  TensorRole::wide);
  binder.optional("beta", {"B", "H", "L"}, TensorRole::activation);
  const Names state = {declare_sequences(binder), "H", "D", "Dv"};
  binder.optional("state_s", state, TensorRole::wide);
  binder.output("out", {"B", "Hq", "L", "Dv"});
  binder.output("final_s", state, TensorRole::wide);
  if (!binder.params().is_set("scale")) {
    binder.resolve(binder.params().with_real("scale", 1 / std::sqrt(binder.dim("D"))));
  }
}

}  // namespace

Variant gated_delta() {
  return {.name = "gated_delta",
          .summary = "the gated delta rule, and with it gated linear attention and DeltaNet",
          .params = {{"scale", Kind::real, "null"}},
          .declare = declare_gated_delta,
          .dims = {"B", "N", "Hq", "H", "L", "D", "Dv"},
          .claims = {{"causality"},
                     {"state-carry"},
                     {"packing"},
                     {"linearity"},
                     {"hidden-nan"},
                     {"hidden-bits"}},
          .per_head = true};
}

}  // namespace attncheck::schemas
