#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

void declare_fractal(Binder& binder) {
  binder.input("x", {"B", "L", "C"});
  declare_fractal_weights(binder, "", binder.params());
  binder.optional("state_s", {"B", "N", "H", "D", "D"}, TensorRole::wide);
  binder.optional("state_z", {"B", "N", "H", "D"}, TensorRole::wide);
  binder.output("out", {"B", "L", "C"});
  binder.output("final_s", {"B", "N", "H", "D", "D"}, TensorRole::wide);
  binder.output("final_z", {"B", "N", "H", "D"}, TensorRole::wide);
}

}  // namespace

void declare_fractal_weights(Binder& binder, const std::string& prefix, const Params& params) {
  binder.define("H", params.integer("heads"));
  binder.require_divides("H", "C");
  binder.define("D", binder.dim("C") / binder.dim("H"));
  binder.weight(prefix + "w_qkv", {"3", "C", "C"});
  binder.weight(prefix + "b_qkv", {"3", "C"});
  binder.weight(prefix + "w_out", {"C", "C"});
  binder.weight(prefix + "b_out", {"C"});
  binder.weight(prefix + "level_logits", {"N"});
  binder.optional(prefix + "level_offsets", {"N"}, TensorRole::weight);
}

Variant fractal() {
  return {.name = "fractal",
          .summary = "multi-level linear attention with projections",
          .params = {{"heads", Kind::positive_count, ""}},
          .declare = declare_fractal,
          .dims = {"B", "L", "C", "H", "D", "N"},
          .claims = {{"causality"}, {"state-carry"}, {"hidden-nan"}, {"hidden-bits"}}};
}

}  // namespace attncheck::schemas
