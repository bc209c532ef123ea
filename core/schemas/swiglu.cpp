#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

void declare_swiglu(Binder& binder) {
  binder.output("out", declare_rows(binder));
  declare_swiglu_weights(binder, "");
}

}  // namespace

void declare_swiglu_weights(Binder& binder, const std::string& prefix) {
  binder.weight(prefix + "gate_proj.weight", {"F", "C"});
  binder.weight(prefix + "up_proj.weight", {"F", "C"});
  binder.weight(prefix + "down_proj.weight", {"C", "F"});
}

Variant swiglu() {
  return {.name = "swiglu",
          .summary = "the gated feed-forward block",
          .dims = {{"B", Counts::batch_items, {independent}},
                   {"L", Counts::tokens, {independent}},
                   {"C", Counts::channels},
                   {"F", Counts::channels}},
          .inputs = {hidden_states(kAxesVary)},
          .outputs = {result(kAxesVary)},
          .has_weights = true,
          .declare = declare_swiglu};
}

}  // namespace attncheck::schemas
