#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

void draw_transformer_layer(Sketch& sketch) {
  draw_hybrid_context(sketch);
  sketch.add("attn_norm.weight", {"C"}, normal(0.25, 1));
  draw_hybrid_weights(sketch, "attention.");
  sketch.add("ffn_norm.weight", {"C"}, normal(0.25, 1));
  draw_swiglu_weights(sketch, "ffn.");
}

}  // namespace

Family transformer_layer_family() {
  Family family{
      "transformer_layer",
      "",
      draw_transformer_layer,
      {{"random", "blocks in parallel, or one weight for both norms", "B=2"},
       {"small-inputs", "the wrong epsilon in the norms", "", {{"x", normal(0x1p-9)}}},
       {"large-inputs", "a residual taken after the norm", "", {{"x", normal(2.5)}}},
       {"offset-inputs", "inputs that are far from centred", "", {{"x", normal(0.5, 1.5)}}},
       {"constants", "roundings that add up on equal inputs", "L=20", {{"x", all(0.7)}}},
       {"past", "the past ignored, or a base that is always 10000", "P=4 L=3 rope_base=100"},
       {"every-option",
        "options that do not reach the attention",
        "causal=false softcap=1.5 linear_scope=all",
        {{"mask", share(0.6)}}}}};
  family.with_gradients = {{"random", "a residual left out"},
                           {"every-option", "options that do not reach the attention"}};
  return family;
}

}  // namespace attncheck::golden
