#include <cmath>

#include "properties/variants/magnitudes.h"
#include "properties/variants/packing.h"
#include "properties/variants/parts.h"

namespace attncheck::suites {
namespace {

// Tokens times the state's size: a few milliseconds.
constexpr double kStateUpdates = 3e5;
// The same for the originals at real shapes: 4,096 tokens of two heads of 128.
constexpr double kMostStateUpdates = 1.4e8;

void choose_linear_params(Draft& draft) {
  draft.choose("feature_map", {"elu1", "identity"}, 0.3);
  draft.choose("offset", {"0", "0.25", "1", "0.381966"}, 0.3);
  choose_scale(draft, {"1", "0.125", "0.3"}, 0.3);
  draft.choose("causal", {"true", "false"}, 0.25);
  // A fixed epsilon is used by one kind of normalization only.
  draft.choose("normalize",
               draft.is_fixed("epsilon") ? Names{"epsilon"} : Names{"guard", "epsilon", "none"},
               0.45);
  if (draft.params().word("normalize") == "epsilon") {
    draft.choose("epsilon", {"1e-6", "0.125", "2"}, 0.6);
  }
}

// Inputs whose features are about `size`.
Fill features_near(const Params& params, double size) {
  if (params.word("feature_map") == "identity") {
    return [=](const Element& e) { return size * (0.5 + e.uniform()); };
  }
  // The inverse of elu1, to the nearest power of two.
  const double centre = size < 1 ? std::ilogb(size) * 0.693 : size;
  return gaussian(size < 1 ? 0.3 : size / 4, centre - params.real("offset"));
}

// For the queries and the keys. A denominator is a sum of up to `terms` products.
using FeatureFills = std::pair<Fill, Fill>;

FeatureFills usual_features(Draft& draft, double /*terms*/) {
  const Params& params = draft.params();
  if (params.word("feature_map") == "identity" && params.word("normalize") != "none") {
    return {features_near(params, 1), features_near(params, 1)};
  }
  return {gaussian(), gaussian()};
}

FeatureFills signed_features(Draft& /*draft*/, double /*terms*/) {
  return {gaussian(), gaussian()};
}

FeatureFills constant_features(Draft& /*draft*/, double /*terms*/) {
  return {constant(0.3), constant(0.7)};
}

// Where exp(x) − 1 + 1 has lost most bits, yet the denominator is clear of the guard.
FeatureFills tiny_features(Draft& draft, double /*terms*/) {
  const bool half = draft.dtype() == DType::f16;
  const Fill tiny =
      features_near(draft.params(), half ? 0x1p-9 : draft.one_of("size", {0x1p-17, 0x1p-26}));
  const Fill usual = features_near(draft.params(), 4);
  return draft.chance("the keys are tiny", 0.5) ? std::pair(usual, tiny) : std::pair(tiny, usual);
}

// Past the range of exp. In f16 the other side is small, which keeps their products in range.
FeatureFills huge_features(Draft& draft, double /*terms*/) {
  const bool half = draft.dtype() == DType::f16;
  const Fill huge = features_near(draft.params(), half ? 100 : 1000);
  const Fill other = half ? features_near(draft.params(), 0x1p-4) : huge;
  return draft.chance("the keys are huge", 0.5) ? std::pair(other, huge) : std::pair(huge, other);
}

// The denominator passes 1e-10 as the sequence goes on.
FeatureFills features_near_the_guard(Draft& draft, double terms) {
  const double size = std::sqrt(1e-10 * draft.one_of("final denominator", {8, 2, 200}) / terms);
  return {features_near(draft.params(), size), features_near(draft.params(), size)};
}

struct LinearFills {
  FeatureFills (*features)(Draft&, double terms) = usual_features;
  Fill values = {};  // in place of Gaussian ones with the case's edges
};

std::vector<Probe> linear_probes() {
  using namespace prefer;
  const Preferences stateless = {state_s(false), state_z(false)};
  const Probe near_the_guard{
      .name = "near the guard",
      .preferred = stateless.with({normalize(false), offset(false), scale(false)}),
      .fills = LinearFills{.features = features_near_the_guard}};
  // They cancel in the denominator, more with each channel.
  const Probe with_signs{.name = "signed features",
                         .largest = Size::tiny,
                         .channels = {2, 4, 8},
                         .fills = LinearFills{.features = signed_features}};
  return {kRandom.up_to(Size::very_large),
          kRandom.up_to(Size::small).preferring({state_s(true), state_z(true)}),
          kReadout.preferring(stateless),
          kEdgeReadout.from(Size::medium).up_to(Size::very_large).preferring(stateless),
          kAwkwardHeads,
          kTinyFeatures.preferring(stateless.with({feature_map(false)}))
              .filling(LinearFills{.features = tiny_features}),
          {.name = "huge features",
           .largest = Size::small,
           .fills = LinearFills{.features = huge_features}},
          near_the_guard.up_to(Size::small),
          with_signs.preferring({feature_map(true)}),
          with_signs.preferring({feature_map(true), normalize(false)}),
          near_the_guard.up_to(Size::tiny),
          kRandom.up_to(Size::small).preferring({normalize("epsilon"), epsilon(true), scale(true)}),
          kPacked.preferring({cu_seqlens(true), state_s(true)}),
          kOffsetValues.up_to(Size::very_large).filling(LinearFills{.values = gaussian(1, 4)}),
          kConstants.up_to(Size::very_large)
              .filling(LinearFills{.features = constant_features, .values = constant(1.1)})};
}

void draw_linear(Draft& draft) {
  choose_linear_params(draft);
  const bool is_long = draft.size() >= Size::large;
  const bool packed = draw_packing(draft);
  const int64_t batch = draw_batch(draft, packed);
  const int64_t heads = draft.dim("H", is_long ? Shape{1} : Shape{1, 2, 3});
  const Shape sizes = draft.channels_or(is_long ? Shape{2, 4, 8} : head_sizes(draft.size()));
  const int64_t d = draft.dim("D", sizes);
  const double widest = 128 * 128 * std::min(1.0, 2 * draft.effort());
  const auto room = [&](int64_t size) {
    return static_cast<double>(size * d) <= widest || draft.is_real() || !draft.allows("Dv", 16);
  };
  const int64_t dv = draw_value_size(draft, d, sizes, 0.4, room);
  const auto [b, h] = draft.originals(batch, heads);
  const auto per_token = [&](int64_t units, int64_t size) {
    return static_cast<double>(std::max<int64_t>(units, 1) * size);
  };
  const double usual = kStateUpdates * draft.effort() / per_token(batch * heads, d * dv);
  const double most = std::min(kMostStateUpdates / per_token(b * h, d * dv),
                               most_tokens(draft, per_token(batch * heads, std::max(d, dv))));
  // Never so short that it stays inside a first chunk of 64.
  const int64_t length = draft.length(
      "L", draft.size(), std::max(draft.room(usual, most, draft.enlargement("D")), 80.0));

  const auto fills = draft.fills<LinearFills>();
  const auto [q, k] = fills.features(draft, static_cast<double>(d * std::max<int64_t>(length, 1)));
  draft.add("q", {b, h, length, d}, q);
  draft.add("k", {b, h, length, d}, k);
  // A state sums the values of a few hundred tokens.
  const double size = value_size(draft, 256);
  Fill v = fills.values ? fills.values : with_edges(draft, gaussian(), size);
  if (draft.probe().readout) {
    v = draft.probe().tilted ? tilted_one_hot(dv, length, /*growing=*/true) : one_hot(dv);
  }
  draft.add("v", {b, h, length, dv}, v);
  const int64_t states = packed ? add_offsets(draft, {{"cu_seqlens", {"L"}, length}}) : b;
  if (draft.uses("state_s", 0.35)) {
    draft.add_wide("state_s", {states, h, d, dv}, gaussian(2 * size));
  }
  if (draft.uses("state_z", 0.35)) {
    draft.add_wide("state_z", {states, h, d}, [](const Element& e) { return 1 + 4 * e.uniform(); });
  }
}

Conventions linear_conventions(const Problem& problem) {
  Conventions found = {
      {"the initial state ignored", without_inputs(problem, {"state_s", "state_z"})}};
  for (const char* assignment :
       {"causal=true", "causal=false", "feature_map=elu1", "feature_map=identity", "normalize=none",
        "normalize=guard", "normalize=epsilon", "offset=0", "scale=1"}) {
    found.push_back({assignment, with_params(problem, {assignment})});
  }
  return found;
}

std::optional<std::string> hidden_by(const Problem& problem, const Shape& row, int64_t key) {
  if (const auto own = own_sequence(problem, row[2]); own && !own->holds_key(key)) {
    return "cu_seqlens";
  }
  return problem.params.flag("causal") && key > row[2] ? std::optional<std::string>("causal=true")
                                                       : std::nullopt;
}

}  // namespace

Suite linear() {
  using namespace prefer;
  Extras edges = with_each({Edge::huge_values, Edge::tiny_values, Edge::outlier_channels});
  edges.push_back({kEdgeValues, {scale(true), Edge::negative_scale}});
  return {.default_cases = 324,
          .draw = draw_linear,
          .probes = linear_probes(),
          .largest_with_gradients = Size::very_large,
          .real_shapes = {{kPrefill, {H(32), D(64), L(260)}},
                          {kDecode, {B(33), H(8), D(64), L(1), state_s(true), state_z(true)}},
                          {kWideAndLong, {H(1), D(128), L(1030)}},
                          {kManyAndLong, {B(2), H(16), D(8), L(2100)}},
                          {kMixed, {cu_seqlens(true), H(4), D(32), N(9), L(2100), state_s(true)}},
                          {kPrefill, {H(4), D(256), Dv(512), L(33)}},
                          {kPrefill, {H(128), D(32), L(70)}},
                          {kDecode, {H(32), D(128), L(1), state_s(true), state_z(true)}},
                          {kDecode, {B(260), H(2), D(16), L(2)}},
                          {kWideAndLong, {H(2), D(64), L(2100)}},
                          {kManyAndLong, {H(4), D(4), L(33000)}},
                          {kMixed, {cu_seqlens(true), H(8), D(16), N(65), L(520)}},
                          {kPrefill, {B(2), H(16), D(32), L(130)}, "strides"}},
          .real_shapes_with_gradients = {{kPrefill, {H(32), D(64), L(70)}},
                                         {kWideAndLong, {H(1), D(64), L(520)}},
                                         {kManyAndLong, {B(5), H(8), D(8), L(520)}},
                                         {kMixed, {cu_seqlens(true), H(4), D(16), N(9), L(1100)}}},
          .edges = edges,
          .probes_by_dim = {{"N", {kPacked.up_to(Size::large)}}},
          .conventions = linear_conventions,
          .hidden_by = hidden_by};
}

}  // namespace attncheck::suites
