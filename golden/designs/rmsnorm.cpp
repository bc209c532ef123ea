#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

void draw_rmsnorm(Sketch& sketch) {
  sketch.settle("B", 1);
  sketch.settle("L", 3);
  sketch.settle("C", 16);
  sketch.add("x", {"B", "L", "C"});
  sketch.add("weight", {"C"}, normal(0.25, 1));
}

}  // namespace

Family rmsnorm_family() {
  Family family{
      "rmsnorm",
      "",
      draw_rmsnorm,
      {{"random", "any gross error", "B=2"},
       {"odd-width", "a mean over a padded width", "C=33"},
       {"many-rows", "rows past the last full tile left out", "L=19 C=8"},
       {"small-inputs", "epsilon outside the root", "", {{"x", normal(0x1p-10)}}},
       {"epsilon", "a given epsilon ignored", "epsilon=0.01", {{"x", normal(0.1)}}},
       {"huge-inputs", "squares that overflow f16", "", {{"x", normal(300)}}},
       {"offset-inputs", "a mean subtracted, as in LayerNorm", "", {{"x", normal(0.5, 1.5)}}},
       {"constants", "roundings that add up on equal inputs", "L=1 C=300", {{"x", all(0.7)}}}}};
  family.with_gradients = {{"random", "the mean square taken as a constant"},
                           {"many-rows", "rows missing from grad.weight"},
                           {"small-inputs", "epsilon left out of the derivative"}};
  family.values = "x";
  return family;
}

}  // namespace attncheck::golden
