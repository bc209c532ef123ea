#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

void declare_fractal(Binder& binder) {
  binder.input("x");
  declare_fractal_weights(binder, "", binder.params());
  binder.optional("state_s");
  binder.optional("state_z");
  binder.output("out");
  binder.output("final_s");
  binder.output("final_z");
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
  binder.optional_constant(prefix + "level_offsets", {"N"});
}

Variant fractal() {
  const Names sums = {"B", "N", "H", "D", "D"};
  const Names normalizers = {"B", "N", "H", "D"};
  return {.name = "fractal",
          .summary = "multi-level linear attention with projections",
          .params = {{"heads", Kind::positive_count, ""}},
          .dims = {{"B", Counts::batch_items, {independent}},
                   {"L", Counts::tokens, {causal}},
                   {"C", Counts::channels},
                   {"H", Counts::heads},
                   {"D", Counts::channels},
                   {"N", Counts::levels}},
          .inputs = {hidden_states({"B", "L", "C"}),
                     {"state_s", sums, TensorRole::wide},
                     {"state_z", normalizers, TensorRole::wide}},
          .outputs = {result({"B", "L", "C"}), final_state("final_s", sums, "state_s"),
                      final_state("final_z", normalizers, "state_z")},
          .has_weights = true,
          .declare = declare_fractal,
          .claims = {{"causality"}, {"state-carry"}, {"hidden-nan"}, {"hidden-bits"}}};
}

}  // namespace attncheck::schemas
