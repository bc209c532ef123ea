#include "properties/variants/parts.h"

namespace attncheck::suites {
namespace {

constexpr double kHiddenElements = 8e3;
// Rows times the size of a weight, at real shapes: about a second in the ensemble.
constexpr double kMostProducts = 4e6;

void draw_swiglu(Draft& draft) {
  const int64_t b = draft.batch();
  const int64_t channels = draft.dim("C", head_sizes(draft.size()));
  const int64_t hidden = add_swiglu_weights(draft, "", channels);
  const double usual = kHiddenElements / static_cast<double>(hidden + channels);
  const double most =
      kMostProducts / static_cast<double>(std::max<int64_t>(b, 1) * hidden * channels);
  const int64_t rows = draft.length("L", draft.size(), draft.room(usual, most));
  draft.add("x", {b, rows, channels}, layer_input(draft));
}

Conventions swiglu_conventions(const Problem& problem) {
  Case swapped = problem.to_case();
  std::swap(swapped.inputs["gate_proj.weight"], swapped.inputs["up_proj.weight"]);
  return {{"the gate and up projections swapped", swapped}};
}

}  // namespace

int64_t add_swiglu_weights(Draft& draft, const std::string& prefix, int64_t channels) {
  const int64_t hidden =
      draft.dim("F", draft.size() == Size::tiny ? Shape{1, 3, 8} : Shape{5, 16, 20, 33, 65});
  // Gates past 88 overflow a sigmoid that is written exp(x)/(1 + exp(x)).
  draft.add_weight(prefix + "gate_proj.weight", hidden, channels,
                   draft.is("saturated gates") ? 64 : 1);
  draft.add_weight(prefix + "up_proj.weight", hidden, channels);
  draft.add_weight(prefix + "down_proj.weight", channels, hidden);
  return hidden;
}

Suite swiglu() {
  std::vector<Probe> probes = layer_probes(Size::large);
  probes.push_back({"saturated gates", Size::small});
  return {.default_cases = 132,
          .draw = draw_swiglu,
          .probes = probes,
          .real_shapes = {{"decode", "C=4096, F=17, L=1"},
                          {"decode", "C=8, F=14336, L=1"},
                          {"prefill", "C=128, F=344, L=5"},
                          {"decode", "B=65, C=32, F=65, L=1"},
                          {"prefill", "C=4, F=5, L=4100"}},
          .edges = with_each({Edge::outlier_channels, Edge::zero_rows}),
          .conventions = swiglu_conventions};
}

}  // namespace attncheck::suites
