#include <cmath>

#include "properties/variants/parts.h"

namespace attncheck::suites {
namespace {

// Tokens times levels and heads. The ensemble steps through each a dozen times or more.
constexpr double kSteps = 400;
// The same times a state's size, at real shapes: about a second.
constexpr double kMostStateSteps = 4e6;

void draw_fractal(Draft& draft) {
  const int64_t b = draft.batch();
  const Heads heads = draw_heads(draft, /*even_size=*/false, "heads");
  const int64_t levels =
      draft.dim("N", draft.size() > Size::medium ? Shape{1} : Shape{1, 2, 3, 3, 4});
  const auto recurrences = static_cast<double>(std::max<int64_t>(b, 1) * heads.count * levels);
  const double room =
      draft.room(kSteps / recurrences,
                 kMostStateSteps / recurrences / static_cast<double>(heads.size * heads.size));
  const double most =
      draft.size() > Size::medium && !draft.is_real() ? INFINITY : std::max(room, 70.0);
  const int64_t length = draft.length("L", draft.size(), most);
  draft.add("x", {b, length, heads.channels()}, layer_input(draft));
  add_fractal_weights(draft, "", heads, levels);
  const Shape sums = {b, levels, heads.count, heads.size};
  if (draft.uses("state_s", 0.35)) {
    draft.add_wide("state_s", {b, levels, heads.count, heads.size, heads.size}, gaussian(2));
  }
  if (draft.uses("state_z", 0.35)) {
    draft.add_wide("state_z", sums, [](const Element& e) { return 1 + 4 * e.uniform(); });
  }
}

Conventions fractal_conventions(const Problem& problem) {
  Case transposed = problem.to_case();
  for (const char* name : {"w_qkv", "w_out"}) {
    transposed.inputs[name] = problem.input(name).swap_axes(-1, -2);
  }
  return {{"the initial state ignored", without_inputs(problem, {"state_s", "state_z"})},
          {"the weights transposed, as x·Wᵀ", transposed}};
}

}  // namespace

void add_fractal_weights(Draft& draft, const std::string& prefix, Heads heads, int64_t levels) {
  const int64_t channels = heads.channels();
  const auto width = static_cast<double>(channels);
  // Far enough down that exp(x) − 1 + 1 has lost most bits, and not so far that f16 underflows.
  const double query_level = !draft.fills<LayerFills>().tiny_features ? 0
                             : draft.dtype() == DType::f16            ? -7
                                                                      : -13;
  draft.add(prefix + "w_qkv", {3, channels, channels},
            draft.is(kConstants) ? constant(0.7 / width) : gaussian(1 / std::sqrt(width)));
  draft.add(prefix + "b_qkv", {3, channels},
            [=](const Element& e) { return 0.3 * e.normal() + (e[0] == 0 ? query_level : 0); });
  draft.add_weight(prefix + "w_out", channels, channels);
  draft.add(prefix + "b_out", {channels}, gaussian(0.1));
  draft.add(prefix + "level_logits", {levels}, gaussian());
  if (draft.chance("level_offsets", 0.3)) {
    draft.add(prefix + "level_offsets", {levels}, gaussian());
  }
}

Suite fractal() {
  using namespace prefer;
  std::vector<Probe> probes = layer_probes(Size::very_large);
  probes.push_back(kTinyFeatures.preferring({state_s(false), state_z(false)})
                       .filling(LayerFills{.tiny_features = true}));
  return {.default_cases = 90,
          .draw = draw_fractal,
          .probes = probes,
          .real_shapes = {{kPrefill, {H(16), D(4), N(2), L(33)}},
                          {kDecode, {B(17), H(4), D(4), N(3), L(1), state_s(true), state_z(true)}},
                          {kPrefill, {H(1), D(64), N(2), L(17)}},
                          {kDecode, {H(1), D(128), N(1), L(1), state_s(true), state_z(true)}},
                          {kManyAndLong, {B(2), H(4), D(2), N(2), L(520)}}},
          .edges = with_each({Edge::zero_rows}),
          .conventions = fractal_conventions};
}

}  // namespace attncheck::suites
