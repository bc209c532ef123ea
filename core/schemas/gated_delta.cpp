#include <cmath>

#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

void declare_gated_delta(Binder& binder) {
  binder.input("q");
  binder.input("k");
  binder.input("v");
  binder.require_divides("H", "Hq");
  const bool per_channel = binder.has("log_decay") && binder.peek("log_decay").rank() > 3;
  binder.optional("log_decay", per_channel ? Names{"B", "H", "L", "D"} : Names{"B", "H", "L"});
  binder.optional("beta");
  const Names state = {declare_sequences(binder), "H", "D", "Dv"};
  binder.optional("state_s", state);
  binder.output("out");
  binder.output("final_s", state);
  if (!binder.params().is_set("scale")) {
    binder.resolve(binder.params().with_real("scale", 1 / std::sqrt(binder.dim("D"))));
  }
}

}  // namespace

Variant gated_delta() {
  return {.name = "gated_delta",
          .summary = "the gated delta rule, and with it gated linear attention and DeltaNet",
          .params = {scale_param("null")},
          .dims = {{"B", Counts::batch_items, {independent}},
                   {"N", Counts::sequences},
                   {"N+1", Counts::sequences, {derived}},
                   {"Hq", Counts::query_heads, {independent}},
                   {"H", Counts::heads, {independent}},
                   {"L", Counts::tokens, {causal}},
                   {"D", Counts::channels},
                   {"Dv", Counts::channels}},
          .inputs = {queries({"B", "Hq", "L", "D"}),
                     keys({"B", "H", "L", "D"}, {bounded}),
                     values({"B", "H", "L", "Dv"}),
                     {"log_decay", kAxesVary, TensorRole::wide, {follows_layout, bounded}},
                     {"beta", {"B", "H", "L"}, TensorRole::activation, {follows_layout, bounded}},
                     sequence_offsets(),
                     {"state_s", kAxesVary, TensorRole::wide}},
          .outputs = {result({"B", "Hq", "L", "Dv"}, {follows_layout}),
                      final_state("final_s", kAxesVary, "state_s")},
          .declare = declare_gated_delta,
          .claims = {{"causality"},
                     {"state-carry"},
                     {"packing"},
                     {"linearity"},
                     {"hidden-nan"},
                     {"hidden-bits"}}};
}

}  // namespace attncheck::schemas
