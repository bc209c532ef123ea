#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

void draw_swiglu(Sketch& sketch) {
  sketch.settle("B", 1);
  sketch.settle("L", 3);
  sketch.settle("C", 8);
  sketch.add("x", {"B", "L", "C"});
  draw_swiglu_weights(sketch, "");
}

}  // namespace

void draw_swiglu_weights(Sketch& sketch, const std::string& prefix) {
  sketch.settle("F", 12);
  sketch.add(prefix + "gate_proj.weight", {"F", "C"}, weights());
  sketch.add(prefix + "up_proj.weight", {"F", "C"}, weights());
  sketch.add(prefix + "down_proj.weight", {"C", "F"}, weights());
}

Family swiglu_family() {
  // With x about 1, every gate is about this.
  const auto gates_near = [](double gate) -> Pattern {
    return [=](const Place& at) { return gate / static_cast<double>(at.size(-1)); };
  };
  const Choice ones = {"x", normal(0.1, 1)};
  Family family{"swiglu",
                "",
                draw_swiglu,
                {{"random", "the gate and up projections swapped", "B=2"},
                 {"odd-width", "hidden channels past the last full vector dropped", "F=39"},
                 {"large-inputs", "a gate that is right only near 0", "", {{"x", normal(2.5)}}},
                 {"constants", "roundings that add up on equal inputs", "", {{"x", all(0.7)}}},
                 {"high-gates",
                  "a sigmoid that overflows",
                  "",
                  {ones, {"gate_proj.weight", gates_near(110)}}},
                 {"low-gates",
                  "silu cut off below some value",
                  "",
                  {ones, {"gate_proj.weight", gates_near(-12)}},
                  {DType::f16}},
                 {"small-inputs", "an approximate sigmoid near 0", "", {{"x", normal(0.1)}}}}};
  family.with_gradients = {{"random", "a wrong derivative of silu"},
                           {"high-gates", "a sigmoid that overflows"}};
  return family;
}

}  // namespace attncheck::golden
