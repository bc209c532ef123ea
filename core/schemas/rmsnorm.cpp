#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

void declare_rmsnorm(Binder& binder) {
  binder.output("out", declare_rows(binder));
  binder.weight("weight", {"C"});
}

}  // namespace

Names declare_rows(Binder& binder) {
  Names axes;
  const int leading = binder.peek("x").rank() - 1;
  for (int axis = 0; axis < leading; ++axis) {
    if (axis == leading - 1) {
      axes.emplace_back("L");
    } else {
      axes.push_back(axis == 0 ? "B" : fmt::format("row{}", axis));
      binder.allow_empty(axes.back());
    }
  }
  axes.emplace_back("C");
  binder.input("x", axes);
  return axes;
}

Variant rmsnorm() {
  return {.name = "rmsnorm",
          .summary = "root-mean-square normalization",
          .params = {{"epsilon", Kind::non_negative, "1e-6"}},
          .dims = {{"B", Counts::batch_items, {independent}},
                   {"L", Counts::tokens, {independent}},
                   {"C", Counts::channels}},
          .inputs = {hidden_states(kAxesVary)},
          .outputs = {result(kAxesVary)},
          .has_weights = true,
          .declare = declare_rmsnorm};
}

}  // namespace attncheck::schemas
