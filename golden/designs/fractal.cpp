#include <cmath>

#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

void draw_fractal(Sketch& sketch) {
  sketch.settle("B", 1);
  sketch.settle("L", 5);
  draw_heads(sketch, sketch.params().integer("heads"), /*even_size=*/false);
  sketch.add("x", {"B", "L", "C"});
  draw_fractal_weights(sketch, "");
  sketch.add_optional("state_s", {"B", "N", "H", "D", "D"}, TensorRole::wide);
  sketch.add_optional("state_z", {"B", "N", "H", "D"}, TensorRole::wide);
}

}  // namespace

void draw_fractal_weights(Sketch& sketch, const std::string& prefix) {
  sketch.set(prefix.empty() ? "heads" : "mixer_params.heads", sketch.size("H"));
  sketch.settle("N", 3);
  sketch.add(prefix + "w_qkv", {"3", "C", "C"}, weights());
  sketch.add(prefix + "b_qkv", {"3", "C"}, normal(0.3));
  sketch.add(prefix + "w_out", {"C", "C"}, weights());
  sketch.add(prefix + "b_out", {"C"}, normal(0.1));
  sketch.add(prefix + "level_logits", {"N"}, cycle({0.5, 1.5, -0.25}));
  sketch.add_optional(prefix + "level_offsets", {"N"});
}

Family fractal_family() {
  const auto queries_near = [](double level) -> Pattern {
    return [=](const Place& at) { return 0.3 * at.normal() + (at[-2] == 0 ? level : 0); };
  };
  const Pattern nan_at_end =
      except(normal(), NAN, [](const Place& at) { return at[-2] == at.size(-2) - 1; });
  Family family{
      "fractal",
      "heads=2",
      draw_fractal,
      {{"random", "wrong weights or offsets for the levels", "B=2"},
       {"one-level", "a single head and level", "H=1 N=1 D=5"},
       {"level-offsets", "given offsets ignored", "", {{"level_offsets", cycle({-1, 2, 0.5})}}},
       {"state",
        "an initial state ignored, or ordered by head",
        "L=2",
        {{"state_s", normal(2)}, {"state_z", uniform(1, 5)}}},
       {"short-last-chunk", "a short last chunk that spoils the final state", "L=33 N=2 D=2"},
       {"large-inputs", "a feature map that is right only near 0", "", {{"x", normal(2.5)}}},
       {"offset-inputs", "inputs that are far from centred", "", {{"x", normal(0.5, 1.5)}}},
       {"constants", "roundings that add up on equal inputs", "L=40 N=2 D=2", {{"x", all(0.7)}}},
       {"small-features", "elu1 computed as (exp(x) - 1) + 1", "", {{"b_qkv", queries_near(-7)}}},
       {"tiny-features",
        "elu1 computed as (exp(x) - 1) + 1",
        "",
        {{"b_qkv", queries_near(-13)}},
        {DType::f16}},
       {"future-nan", "a future token multiplied by 0", "", {{"x", nan_at_end}}, {}, kHiddenNan}}};
  family.with_gradients = {{"random", "any gross error"},
                           {"state", "a wrong gradient of the initial state"}};
  return family;
}

}  // namespace attncheck::golden
