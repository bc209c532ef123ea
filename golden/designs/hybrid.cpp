#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

void draw_hybrid(Sketch& sketch) {
  draw_hybrid_context(sketch);
  draw_hybrid_weights(sketch, "");
}

}  // namespace

void draw_heads(Sketch& sketch, int64_t heads, bool even_size) {
  const int64_t count = sketch.settle("H", heads);
  const int64_t size = sketch.settle("D", 4, [&](int64_t candidate) {
    return (!even_size || candidate % 2 == 0) && sketch.allows("C", count * candidate);
  });
  sketch.define("C", count * size);
}

void draw_hybrid_context(Sketch& sketch) {
  sketch.settle("B", 1);
  draw_heads(sketch, 2, /*even_size=*/true);
  const int64_t length = sketch.settle("L", 5);
  sketch.define("P+L", length + sketch.settle("P", 0));
  sketch.add("x", {"B", "L", "C"});
  if (sketch.size("P") > 0) {
    sketch.add("past_k", {"B", "H", "P", "D"});
    sketch.add("past_v", {"B", "H", "P", "D"});
  }
  sketch.add_optional("mask", {"B", "H", "L", "P+L"}, TensorRole::mask);
}

void draw_hybrid_weights(Sketch& sketch, const std::string& prefix) {
  for (const char* projection : {"q_proj", "k_proj", "v_proj", "o_proj"}) {
    sketch.add(prefix + projection + ".weight", {"C", "C"}, weights());
  }
  sketch.add(prefix + "alpha_router.0.weight", {"H", "C"}, weights());
  sketch.add(prefix + "alpha_router.0.bias", {"H"}, cycle({1.5, -1}));
}

Family hybrid_family() {
  const Pattern empty_rows = except(share(0.6), 0, [](const Place& at) { return at[-2] % 2 == 1; });
  Family family{
      "hybrid",
      "",
      draw_hybrid,
      {{"random", "the two paths' weights swapped, or a linear path that sees the future", "B=2"},
       {"not-causal", "causality that cannot be turned off", "causal=false"},
       {"linear-sees-all", "linear_scope ignored", "linear_scope=all"},
       {"softcap", "causality dropped under a softcap", "softcap=1.5", {{"x", normal(1.5)}}},
       {"mask", "a path that ignores the mask", "", {{"mask", share(0.6)}}},
       {"softcap-mask",
        "a mask under a softcap",
        "softcap=5 causal=false",
        {{"mask", share(0.6), {"L", "P+L"}}}},
       {"empty-rows", "NaN where no key is visible", "", {{"mask", empty_rows}}},
       {"past", "the past ignored, or positions that restart after it", "P=4 L=3"},
       {"decode", "the wrong corner for a single token", "P=35 L=1"},
       {"rope-base", "a base that is always 10000", "rope_base=100 L=9"},
       {"small-inputs", "a guard or an epsilon of the wrong size", "", {{"x", normal(0x1p-9)}}},
       {"large-inputs",
        "a softmax or a router that fails when it saturates",
        "",
        {{"x", normal(2.5)}}},
       {"constants", "roundings that add up on equal inputs", "L=20", {{"x", all(0.7)}}},
       {"offset-inputs", "inputs that are far from centred", "", {{"x", normal(0.5, 1.5)}}}}};
  family.with_gradients = {{"random", "a path or the router left out"},
                           {"softcap", "the derivative of the cap left out"},
                           {"past", "wrong gradients of the past"}};
  return family;
}

}  // namespace attncheck::golden
