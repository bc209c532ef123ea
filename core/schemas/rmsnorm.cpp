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
          .declare = declare_rmsnorm,
          .dims = {"B", "L", "C"}};
}

}  // namespace attncheck::schemas
