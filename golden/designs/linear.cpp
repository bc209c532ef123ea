#include <cmath>

#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

void draw_linear(Sketch& sketch) {
  sketch.settle("B", 1);
  sketch.settle("H", 1);
  sketch.settle("L", 6);
  sketch.settle("Dv", sketch.settle("D", 4));
  sketch.add("q", {"B", "H", "L", "D"});
  sketch.add("k", {"B", "H", "L", "D"});
  sketch.add("v", {"B", "H", "L", "Dv"});
  const std::string states = draw_sequences(sketch);
  sketch.add_optional("state_s", {states, "H", "D", "Dv"}, TensorRole::wide);
  sketch.add_optional("state_z", {states, "H", "D"}, TensorRole::wide);
}

}  // namespace

Family linear_family() {
  const std::vector<Choice> state = {{"state_s", normal(2)}, {"state_z", uniform(1, 5)}};
  const Pattern nan_at_end =
      except(normal(), NAN, [](const Place& at) { return at[-2] == at.size(-2) - 1; });
  Family family{
      "linear",
      "",
      draw_linear,
      {{"random", "any gross error", "B=2 H=2 D=8 Dv=3"},
       {"one-token", "a token left out of its own sum", "L=1"},
       {"readout", "a future token seen", "D=8", {{"v", one_hot()}}},
       {"chunk-edge", "a token lost or doubled at a chunk's edge", "L=66 D=8", {{"v", one_hot()}}},
       {"head-72", "channels past the last full vector left out", "L=3 D=72 Dv=5"},
       {"state", "an initial state ignored or transposed", "B=2 H=2 L=2", state},
       {"decode", "a state carried wrongly through one token", "L=1 Dv=3", state},
       {"no-tokens", "a state cleared by a call with no tokens", "L=0", state},
       {"short-last-chunk", "a short last chunk that spoils the final state", "L=33"},
       {"many-chunks", "a state held in too few bits", "L=300", {{"v", normal(1, 4)}}},
       {"not-causal", "a global sum that stops at a chunk's end", "causal=false L=70"},
       {"offset", "the offset missing from q or k", "offset=1"},
       {"unnormalized", "a scale ignored, or a division that was not asked for",
        "normalize=none feature_map=identity scale=0.125"},
       {"epsilon", "epsilon as a floor, or a scale assumed to cancel",
        "normalize=epsilon epsilon=2 scale=0.3"},
       {"negative-denominator",
        "a guard without its absolute value",
        "feature_map=identity",
        {{"q", uniform(-1.5, -0.5)}, {"k", uniform(0.5, 1.5)}}},
       {"small-features", "elu1 computed as (exp(x) - 1) + 1", "", {{"q", normal(0.3, -7)}}},
       {"tiny-features",
        "elu1 computed as (exp(x) - 1) + 1",
        "",
        {{"q", normal(0.3, -14)}},
        {DType::f16}},
       {"huge-features", "an overflow in elu1's unused branch", "", {{"q", uniform(90, 110)}}},
       {"above-the-guard",
        "a guard that fires too early",
        "",
        {{"q", normal(0.2, -10)}, {"k", normal(0.2, -10)}},
        {DType::f16}},
       {"below-the-guard",
        "a missing guard",
        "",
        {{"q", normal(0.2, -15)}, {"k", normal(0.2, -15)}},
        {DType::f16}},
       {"constants",
        "roundings that add up on equal inputs",
        "L=200",
        {{"q", all(0.3)}, {"k", all(0.7)}, {"v", all(1.1)}}},
       {"packed",
        "a state that crosses into the next sequence",
        "L=8 N=2",
        {{"cu_seqlens", cycle({0, 3, 8})}}},
       {"packed-states",
        "the wrong state for a sequence, or none for an empty one",
        "L=8 N=3 H=2",
        {state[0], state[1], {"cu_seqlens", cycle({0, 3, 3, 8})}}},
       {"future-nan",
        "a future token multiplied by 0",
        "causal=true",
        {{"v", nan_at_end}},
        {},
        kHiddenNan}}};
  family.with_gradients = {{"random", "the denominator's term missing from grad.q or grad.k"},
                           {"not-causal", "causality that cannot be turned off"},
                           {"state", "a wrong gradient of the initial state"},
                           {"chunk-edge", "a token lost or doubled at a chunk's edge"},
                           {"unnormalized", "the scale left out"},
                           {"epsilon", "epsilon left out of the denominator"},
                           {"offset", "the feature map's derivative taken without the offset"},
                           {"below-the-guard", "a guarded denominator that is differentiated"},
                           {"packed-states", "gradients that cross between sequences"}};
  family.values = "v";
  return family;
}

}  // namespace attncheck::golden
