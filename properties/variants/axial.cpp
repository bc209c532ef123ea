#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "properties/checks/masked_lattice.h"
#include "properties/variants/parts.h"

namespace attncheck::suites {
namespace {

void choose_axial_params(Draft& draft) {
  draft.choose("layers", {"1", "2", "3"}, 0.45);
  // Pooling is used by pooled kernels only.
  const bool pools_all = draft.is_fixed("pooling") && draft.fixed().word("pooling") == "all";
  draft.choose("per_line", pools_all ? Names{"false"} : Names{"true", "false"}, 0.5);
  if (!draft.params().flag("per_line")) {
    draft.choose("pooling", {"present", "all"}, 0.2);
  }
  draft.choose("gate", {"softmax", "leaky_relu"}, 0.3);
  draft.flag("qk_norm", 0.3);
  draft.flag("kernel_residual", 0.3);
  draft.choose("norm", {"true", "false"}, 0.25);
  draft.choose("residual", {"true", "false"}, 0.25);
}

Shape draw_axes(Draft& draft, int64_t rank) {
  Shape axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  Names options = {"null"};
  if (!draft.is_fixed("axes") && draft.accepts("axes") && draft.chance("some axes", 0.35)) {
    std::rotate(axes.begin(), axes.begin() + draft.below("first axis", rank), axes.end());
    if (draft.chance("axes descend", 0.5)) {
      std::reverse(axes.begin() + 1, axes.end());
    }
    axes.resize(1 + draft.below("more axes", rank));
    options = {to_string(axes)};
  }
  draft.choose("axes", options, 0);
  return draft.params().is_set("axes") ? draft.params().integers("axes") : axes;
}

// The lowest rank that the user's own `axes` fit in.
int64_t least_rank(const Draft& draft) {
  int64_t rank = 1;
  if (draft.fixed().is_set("axes")) {
    for (const int64_t axis : draft.fixed().integers("axes")) {
      rank = std::max(rank, axis + 1);
    }
  }
  return rank;
}

Fill bias_for(const Draft& draft, const LatticeDraft& lattice, int64_t axis) {
  const auto fills = draft.fills<LayerFills>();
  if (fills.loud_absent_key && lattice.valid && draft.params().word("gate") == "softmax") {
    // The place with the fewest present cells leads by more than f32's exp can span.
    Shape counts;
    for (int64_t place = 0; place < lattice.shape[axis]; ++place) {
      counts.push_back(
          std::ranges::count(lattice.valid->select(static_cast<int>(axis), place).values(), 1));
    }
    const int64_t loud = std::ranges::min_element(counts) - counts.begin();
    return [=](const Element& e) { return e[1] == loud ? 128 : e.normal(); };
  }
  // Under a signed gate, rows whose scores are all near or below 0 amplify rounding a hundredfold.
  // Their own probe has them; the others keep most scores positive, so that they stay informative.
  const bool lifted = draft.params().word("gate") == "leaky_relu" && !fills.signed_gate;
  return gaussian(1, lifted ? 2.5 : 0);
}

void add_norm(Draft& draft, const std::string& prefix, int64_t channels) {
  if (draft.params().flag("norm")) {
    add_norm_weight(draft, prefix + "weight", channels);
    draft.add(prefix + "bias", {channels}, gaussian(0.25));
  }
}

void add_kernel_weights(Draft& draft, const LatticeDraft& lattice, int64_t axis, int64_t index,
                        int64_t channels) {
  // A signed gate on a dense lattice is not normalized, so each axis would cube the size of h.
  const bool grows = draft.params().word("gate") == "leaky_relu" && !lattice.valid;
  const double gain = grows ? 0.25 : 0.8;
  const int64_t length = lattice.shape[axis];
  const Fill bias = bias_for(draft, lattice, axis);
  const double shrink = grows ? 0.4 / static_cast<double>(length) : 1;
  draft.add_weight(fmt::format("q.{}.weight", index), channels, channels, gain * shrink);
  draft.add_weight(fmt::format("k.{}.weight", index), channels, channels, grows ? 1 : gain);
  draft.add(fmt::format("bias.{}", index), {length, length},
            [&](const Element& e) { return shrink * bias(e); });
  if (draft.params().flag("kernel_residual")) {
    draft.add(fmt::format("gamma.{}", index), {}, gaussian(0.3 * shrink, shrink));
  }
}

void draw_axial(Draft& draft) {
  choose_axial_params(draft);
  const int64_t cells = Shape{8, 24, 48}[std::min(static_cast<size_t>(draft.size()), size_t{2})];
  const LatticeDraft lattice =
      draw_lattice(draft, cells, least_rank(draft), draft.is_fixed("mixer") ? 1 : 0.4);
  const Shape axes = draw_axes(draft, std::ssize(lattice.shape));
  draft.choose("mixer",
               draft.params().flag("time") ? Names{"none", "fractal", "hybrid"} : Names{"none"},
               0.65);
  const std::string mixer = draft.params().word("mixer");
  Heads heads{1, 0};
  if (mixer == "none") {
    heads.size =
        draft.dim("C", draft.size() == Size::tiny ? Shape{1, 3, 4, 8} : Shape{5, 8, 8, 12, 16, 17});
  } else {
    heads = draw_heads(draft, mixer == "hybrid", mixer == "fractal" ? "mixer_params.heads" : "");
  }
  if (mixer == "hybrid") {
    choose_hybrid_params(draft, "mixer_params.");
  }
  const int64_t levels = mixer == "fractal" ? draft.dim("N", {1, 2}) : 0;
  const int64_t channels = heads.channels();
  draft.add("x", lattice.x_shape(channels), layer_input(draft));

  int64_t index = 0;
  for (int64_t layer = 0; layer < draft.params().integer("layers"); ++layer) {
    for (const int64_t axis : axes) {
      add_kernel_weights(draft, lattice, axis, index++, channels);
    }
    draft.add_weight(fmt::format("out.{}.weight", layer), channels, channels);
    draft.add(fmt::format("out.{}.bias", layer), {channels}, gaussian(0.1));
    add_norm(draft, fmt::format("norms.{}.", layer), channels);
    if (mixer == "fractal") {
      add_fractal_weights(draft, fmt::format("mixers.{}.", layer), heads, levels);
    } else if (mixer == "hybrid") {
      add_hybrid_weights(draft, fmt::format("mixers.{}.", layer), heads);
    }
    if (mixer != "none") {
      add_norm(draft, fmt::format("time_norms.{}.", layer), channels);
    }
  }
}

Conventions axial_conventions(const Problem& problem) {
  Conventions found = {
      {"pooling=all: it pools over absent cells too", with_params(problem, {"pooling=all"})}};
  for (const char* assignment :
       {"pooling=present", "per_line=true", "per_line=false", "gate=softmax", "qk_norm=false",
        "residual=true", "residual=false", "mixer_params.linear_scope=all"}) {
    found.push_back({assignment, with_params(problem, {assignment})});
  }
  return found;
}

}  // namespace

Suite axial() {
  using namespace prefer;
  std::vector<Probe> probes = layer_probes(Size::medium);
  const Probe small = kRandom.up_to(Size::small);
  probes.push_back(small.preferring({valid(true), per_line(false)}));
  probes.push_back(small.preferring({time(true), mixer(true)}));
  for (const Size size : {Size::tiny, Size::small}) {
    probes.push_back({.name = "loud absent key",
                      .largest = size,
                      .preferred = {valid(true), gate(false), layers(false)},
                      .fills = LayerFills{.loud_absent_key = true}});
  }
  probes.push_back({.name = "signed gate",
                    .largest = Size::tiny,
                    .preferred = {gate(true), layers(false)},
                    .fills = LayerFills{.signed_gate = true}});
  return {.default_cases = 144,
          .draw = draw_axial,
          .probes = probes,
          .preferred_by_property = {{"hidden-nan", {valid(true)}}, {"unused-nan", {valid(true)}}},
          .real_shapes = {{kLattices, {rank(2), A0(130), A1(2), C(5), layers(false), time(false)}},
                          {kLattices, {rank(2), A0(3), A1(4), C(64), layers(false), time(false)}},
                          {kLattices, {B(17), rank(2), A0(3), A1(2), layers(false), time(false)}}},
          .edges = with_each({Edge::zero_rows}),
          .conceal_more = conceal_absent,
          .checks = {{"masked-lattice", block_lattice_laws}},
          .conceal_unused = conceal_absent,
          .conventions = axial_conventions};
}

}  // namespace attncheck::suites
