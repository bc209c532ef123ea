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
  draft.add_weight(prefix + "gate_proj.weight", hidden, channels,
                   draft.fills<LayerFills>().gate_gain);
  draft.add_weight(prefix + "up_proj.weight", hidden, channels);
  draft.add_weight(prefix + "down_proj.weight", channels, hidden);
  return hidden;
}

Suite swiglu() {
  using namespace prefer;
  std::vector<Probe> probes = layer_probes(Size::large);
  // Gates past 88 overflow a sigmoid that is written exp(x)/(1 + exp(x)).
  probes.push_back(
      {.name = "saturated gates", .largest = Size::small, .fills = LayerFills{.gate_gain = 64}});
  return {.default_cases = 132,
          .draw = draw_swiglu,
          .probes = probes,
          .real_shapes = {{kDecode, {C(4096), F(17), L(1)}},
                          {kDecode, {C(8), F(14336), L(1)}},
                          {kDecode, {C(5376), F(5), L(1)}},
                          {kDecode, {C(4), F(18944), L(2)}},
                          {kPrefill, {C(128), F(344), L(5)}},
                          {kDecode, {B(65), C(32), F(65), L(1)}},
                          {kPrefill, {C(4), F(5), L(4100)}}},
          .edges = with_each({Edge::outlier_channels, Edge::zero_rows}),
          .conventions = swiglu_conventions};
}

}  // namespace attncheck::suites
