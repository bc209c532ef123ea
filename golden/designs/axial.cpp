#include <fmt/core.h>

#include <numeric>

#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

void draw_norm(Sketch& sketch, const std::string& prefix) {
  if (sketch.params().flag("norm")) {
    sketch.add(prefix + "weight", {"C"}, normal(0.25, 1));
    sketch.add(prefix + "bias", {"C"}, normal(0.25));
  }
}

void draw_kernel_weights(Sketch& sketch, int64_t axis, int64_t index) {
  // Under a signed gate, rows that nearly cancel would amplify rounding until nothing is checked.
  const bool is_signed = sketch.params().word("gate") == "leaky_relu";
  sketch.define("A", lattice_length(sketch, axis));
  sketch.add(fmt::format("q.{}.weight", index), {"C", "C"}, weights(is_signed ? 0.2 : 1));
  sketch.add(fmt::format("k.{}.weight", index), {"C", "C"}, weights());
  sketch.add(fmt::format("bias.{}", index), {"A", "A"}, is_signed ? uniform(0.5, 1) : normal());
  if (sketch.params().flag("kernel_residual")) {
    sketch.add(fmt::format("gamma.{}", index), {}, all(index % 2 == 0 ? 0.25 : 2));
  }
}

void draw_mixer(Sketch& sketch, int64_t layer) {
  const std::string mixer = sketch.params().word("mixer");
  if (mixer == "none") {
    return;
  }
  const auto draw_weights = mixer == "fractal" ? draw_fractal_weights : draw_hybrid_weights;
  draw_weights(sketch, fmt::format("mixers.{}.", layer));
  draw_norm(sketch, fmt::format("time_norms.{}.", layer));
}

void draw_axial(Sketch& sketch) {
  const Params params = sketch.params();
  if (params.word("mixer") == "none") {
    sketch.settle("C", 6);
  } else {
    const bool has_heads = params.has("mixer_params.heads");
    draw_heads(sketch, has_heads ? params.integer("mixer_params.heads") : 2,
               /*even_size=*/params.word("mixer") == "hybrid");
  }
  draw_lattice(sketch);
  Shape axes(sketch.size("rank"));
  std::iota(axes.begin(), axes.end(), 0);
  axes = params.is_set("axes") ? params.integers("axes") : axes;
  int64_t index = 0;
  for (int64_t layer = 0; layer < params.integer("layers"); ++layer) {
    for (const int64_t axis : axes) {
      draw_kernel_weights(sketch, axis, index++);
    }
    sketch.add(fmt::format("out.{}.weight", layer), {"C", "C"}, weights());
    sketch.add(fmt::format("out.{}.bias", layer), {"C"}, normal(0.1));
    draw_norm(sketch, fmt::format("norms.{}.", layer));
    draw_mixer(sketch, layer);
  }
}

}  // namespace

Family axial_family() {
  const Choice sparse = {"valid", most_cells()};
  const Pattern last_absent = cycle({1, 1, 1, 0});
  // The absent key leads by more than exp can span in f32.
  const Pattern last_is_loud = except(normal(), 128, [](const Place& at) { return at[-1] == 3; });
  const Pattern one_strong_key = cycle({-30, -30, 1, -30});
  Family family{
      "axial",
      "layers=1",
      draw_axial,
      {{"dense", "any gross error, or the unbiased variance", "B=2 C=4"},
       {"sparse", "absent cells zeroed only before the first axis", "", {sparse}},
       {"rank-3", "an axis folded without moving it", "A0=2 A1=3 A2=2", {sparse}},
       {"two-layers", "the weights of the wrong layer", "layers=2"},
       {"axes",
        "axes contracted in ascending order",
        "axes=[2,0] A0=3 A1=2 A2=3",
        {{"x", normal(2)}}},
       {"bare", "a norm or a residual that cannot be turned off", "norm=false residual=false"},
       {"small-inputs", "the wrong epsilon in the norm", "", {{"x", normal(0x1p-9)}}},
       {"offset-inputs", "inputs that are far from centred", "", {{"x", normal(0.5, 1.5)}}},
       {"constants", "roundings that add up on equal inputs", "", {{"x", all(0.7)}}},
       {"qk-norm", "qk_norm ignored", "qk_norm=true"},
       {"kernel-residual", "one gamma for every kernel", "kernel_residual=true residual=false"},
       {"pooled",
        "pooling that sums or counts absent cells",
        "per_line=false residual=false",
        {sparse}},
       {"pooled-all", "`pooling` ignored", "per_line=false pooling=all", {sparse}},
       {"pooled-time", "pooling over time", "per_line=false time=true residual=false A0=2 A1=3"},
       {"signed-gate", "a signed gate normalized on a dense lattice", "gate=leaky_relu"},
       {"negative-gate",
        "a gate without its leak",
        "gate=leaky_relu axes=[1]",
        {{"bias.0", one_strong_key}}},
       {"loud-absent-key",
        "a softmax over absent keys that underflows",
        "axes=[1]",
        {{"valid", last_absent}, {"bias.0", last_is_loud}}},
       {"fractal-mixer",
        "absent cells that keep the mixer's output",
        "time=true mixer=fractal A0=3 N=2",
        {sparse}},
       {"hybrid-mixer", "a mixer that sees the future, or loses its residual",
        "time=true mixer=hybrid residual=false A0=2 T=4"},
       {"absent-nan",
        "absent cells multiplied by 0",
        "time=false",
        {sparse, {"x", nan_where_absent()}},
        {},
        kHiddenNan}}};
  family.with_gradients = {{"dense", "any gross error"},
                           {"sparse", "a gradient in absent cells"},
                           {"pooled", "pooling that is not differentiated"}};
  return family;
}

}  // namespace attncheck::golden
