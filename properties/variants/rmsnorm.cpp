#include "properties/variants/parts.h"

namespace attncheck::suites {
namespace {

constexpr double kNormalizedElements = 2e4;

void draw_rmsnorm(Draft& draft) {
  draft.choose("epsilon", {"1e-6", "1e-5", "0.01"}, 0.4);
  const int64_t b = draft.batch();
  const Shape widths =
      draft.size() == Size::medium ? Shape{512, 1025, 4096} : head_sizes(draft.size());
  const int64_t channels = draft.dim("C", draft.channels_or(widths));
  const auto width = static_cast<double>(channels);
  // The ensemble runs a dozen times.
  const double most = most_tokens(draft, 12 * width * static_cast<double>(std::max<int64_t>(b, 1)));
  const int64_t rows =
      draft.length("L", draft.size(), draft.room(kNormalizedElements / width, most));
  draft.add("x", {b, rows, channels}, layer_input(draft));
  add_norm_weight(draft, "weight", channels);
}

Conventions rmsnorm_conventions(const Problem& problem) {
  Conventions found;
  for (const char* assignment : {"epsilon=0", "epsilon=1e-6", "epsilon=1e-5"}) {
    found.push_back({assignment, with_params(problem, {assignment})});
  }
  return found;
}

}  // namespace

Suite rmsnorm() {
  using namespace prefer;
  std::vector<Probe> probes = layer_probes(Size::very_large);
  // Squares of these overflow f16, so the sum has to be formed in f32.
  probes.push_back(
      {.name = "huge inputs", .largest = Size::small, .fills = LayerFills{.x = gaussian(300)}});
  probes.push_back({.name = "awkward widths",
                    .largest = Size::small,
                    .channels = kAwkwardHeads.channels,
                    .graded = true});
  return {
      .default_cases = 144,
      .draw = draw_rmsnorm,
      .probes = probes,
      .real_shapes = {{kPrefill, {C(7168), L(9)}},
                      {kDecode, {B(65), C(896), L(1)}},
                      {kPrefill, {C(16384), L(3)}},
                      // No multiples of 1,024, or of 256: Gemma 3 27B, Falcon-7B, and past the next
                      // two powers of two.
                      {kDecode, {C(5376), L(2)}},
                      {kDecode, {C(4544), L(2)}},
                      {kDecode, {C(8960), L(2)}},
                      {kDecode, {C(18944), L(2)}},
                      {kPrefill, {C(8), L(8200)}},
                      {kDecode, {B(5), C(2880), L(1)}},
                      {kDecode, {C(8192), L(1), Edge::outlier_channels}}},
      .real_shapes_with_gradients = {{kPrefill, {C(4096), L(3)}}, {kPrefill, {B(5), C(8), L(260)}}},
      .edges = with_each(
          {Edge::huge_values, Edge::tiny_values, Edge::outlier_channels, Edge::zero_rows}),
      .conventions = rmsnorm_conventions};
}

}  // namespace attncheck::suites
