#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "properties/gate/specialties.h"
#include "properties/variants/gated_delta_specialties.h"
#include "properties/variants/magnitudes.h"
#include "properties/variants/packing.h"
#include "properties/variants/parts.h"

namespace attncheck::suites {
namespace {

// Tokens times the state's size: a few milliseconds.
constexpr double kDeltaUpdates = 6e4;
// The same for the originals at real shapes: 2,048 tokens of two heads of 128.
constexpr double kMostDeltaUpdates = 1.4e8;
// Never so short that it cannot reach a third chunk of 64.
constexpr double kLeastDeltaRoom = 140;

struct DeltaSizes {
  int64_t b = 0;
  int64_t hq = 0;
  int64_t h = 0;
  int64_t hv = 0;
  int64_t length = 0;
  int64_t d = 0;
  int64_t dv = 0;
};

Fill gaussian_keys(Draft& /*draft*/) {
  return gaussian();
}

Fill aligned_keys(Draft& /*draft*/) {
  return gaussian(0.25, 1);
}

Fill constant_keys(Draft& /*draft*/) {
  return constant(0.7);
}

Fill repeated_keys(Draft& draft) {
  const auto period = static_cast<int64_t>(draft.one_of("period", {1, 1, 2, 5}));
  return [=, seed = draft.seed_for("repeated keys")](const Element& e) {
    return signed_unit(mix(mix(seed, e[-2] % period), e[-1]));
  };
}

enum class Decay { usual, strong, lasting };

// An empty Fill stands for the generator's own.
struct DeltaFills {
  bool grouped = false;  // there are more query heads than key heads
  Fill queries = gaussian();
  Fill (*keys)(Draft&) = gaussian_keys;  // their directions
  Fill values = {};
  Fill log_decays = {};
  Decay decay = Decay::usual;  // of the generator's own
  Fill betas = {};
  bool equal_betas = false;
};

std::vector<Probe> delta_probes() {
  using namespace prefer;
  const Preferences decays = {log_decay(true)};
  const Preferences corrects = {beta(true)};
  // What a strong decay leaves of a loud value stands out of the quiet one after it.
  const Fill loud_and_quiet = [](const Element& e) {
    return e.normal() * (e[-2] % 2 == 0 ? 32 : 0x1p-5);
  };
  // Small steps after a large one, which a running sum holds badly.
  const Fill resets = [](const Element& e) { return e.below(24) == 0 ? -100 : -0.1 * e.uniform(); };
  // A factor that 16 bits cannot tell from its neighbours.
  const Fill faint = constant(-0.0012);
  const Fill zero_or_one = [](const Element& e) { return static_cast<double>(e.below(2)); };
  // Models that want negative eigenvalues double the sigmoid.
  const Fill past_one = [](const Element& e) { return 1.9 * e.uniform(); };
  const DeltaFills constants{.queries = constant(0.3),
                             .keys = constant_keys,
                             .values = constant(1.1),
                             .log_decays = faint,
                             .equal_betas = true};
  return {
      kRandom.up_to(Size::very_large),
      kRandom.preferring(decays.with({beta(true), state_s(true), short_keys(true)})),
      {.name = "decay per channel",
       .preferred = decays.with({decay_per_channel(true)}),
       .graded = true},
      kReadout.preferring({state_s(false)}),
      {.name = "strong decay",
       .smallest = Size::small,
       .preferred = decays.with({decay_per_channel(false)}),
       .fills = DeltaFills{.decay = Decay::strong}},
      {.name = "loud and quiet values",
       .largest = Size::small,
       .preferred = decays,
       .fills = DeltaFills{.values = loud_and_quiet, .decay = Decay::strong}},
      {.name = "resets",
       .smallest = Size::small,
       .preferred = decays,
       .fills = DeltaFills{.log_decays = resets}},
      {.name = "no decay",
       .largest = Size::large,
       .preferred = decays,
       .graded = true,
       .fills = DeltaFills{.log_decays = constant(0)}},
      {.name = "faint decay",
       .smallest = Size::medium,
       .largest = Size::large,
       .preferred = decays.with({beta(false)}),
       .graded = true,
       .fills = DeltaFills{.log_decays = faint}},
      {.name = "beta at 0 and 1", .preferred = corrects, .fills = DeltaFills{.betas = zero_or_one}},
      {.name = "beta past 1",
       .preferred = corrects,
       .graded = true,
       .fills = DeltaFills{.betas = past_one}},
      {.name = "repeated keys",
       .smallest = Size::small,
       .largest = Size::large,
       .preferred = corrects,
       .fills = DeltaFills{.keys = repeated_keys, .decay = Decay::lasting, .equal_betas = true}},
      {.name = "aligned keys",
       .smallest = Size::medium,
       .preferred = corrects,
       .fills = DeltaFills{.keys = aligned_keys, .decay = Decay::lasting}},
      {.name = "grouped heads",
       .largest = Size::small,
       .graded = true,
       .fills = DeltaFills{.grouped = true}},
      kAwkwardHeads,
      kPacked.preferring({cu_seqlens(true), state_s(true), an_empty_sequence(true)}),
      kPacked.preferring({cu_seqlens(true), state_s(false)}),
      kOffsetValues.filling(DeltaFills{.values = gaussian(1, 4)}),
      kConstants.up_to(Size::very_large).filling(constants)};
}

// The budget's work grows with D², so the wide heads come in the short cases.
Shape delta_head_sizes(const Draft& draft) {
  switch (draft.size()) {
    case Size::tiny:
      return {1, 2, 3, 4, 5, 8, 16, 64, 128};
    case Size::small:
      return {1, 3, 4, 7, 8, 8, 16, 16, 24, 32, 33, 64};
    case Size::medium:
      return {4, 4, 8, 8, 16, 16, 17, 32, 64};
    default:
      return {2, 4, 8};
  }
}

DeltaSizes draw_delta_sizes(Draft& draft, bool packed) {
  DeltaSizes n;
  // The tape takes seconds over a wide head, and the usual batch has those.
  const bool stays_narrow = draft.has_gradients() && is_side_batch(draft.limits());
  const Shape sizes =
      stays_narrow ? Shape{1, 2, 3, 4, 7, 8} : draft.channels_or(delta_head_sizes(draft));
  n.d = draft.dim("D", sizes);
  n.dv = draw_value_size(draft, n.d, sizes, 0.4);
  const bool wide = std::max(n.d, n.dv) >= 32;
  const bool costly = wide || draft.size() >= Size::large;
  const bool needs_batch = packed || draft.recipe().property == "batch-invariance";
  n.b = wide && !needs_batch ? draft.dim("B", {1}) : draw_batch(draft, packed);
  const bool grouped = draft.fills<DeltaFills>().grouped;
  const bool more_values = has_more_value_heads(draft);
  const Shape few_heads = costly ? Shape{1} : more_values ? Shape{2} : Shape{1, 2};
  n.h = draw_key_heads(draft, "H", grouped ? Shape{2, 3} : few_heads);
  const Shape readers = grouped ? Shape{2 * n.h, 3 * n.h} : Shape{n.h, n.h, n.h, 2 * n.h};
  const bool is_named = draft.dim_rules().limits("Hv") && !draft.allows("Hv", n.h);
  n.hq = draft.dim("Hq", more_values || is_named ? Shape{n.h} : readers,
                   [&](int64_t heads) { return heads % n.h == 0; });
  n.hv = draw_value_heads(draft, n.h, n.hq, more_values);
  const auto readers_in = [](const DeltaSizes& of) {
    return static_cast<double>(std::max<int64_t>(of.b, 1) * std::max(of.hq, of.hv));
  };
  const auto state = static_cast<double>(n.d * (n.d + n.dv));
  const double usual = 2 * kDeltaUpdates * draft.effort() / state / readers_in(n);
  const double tokens =
      most_tokens(draft, readers_in(n) * static_cast<double>(std::max(n.d, n.dv)));
  const Draft::Originals few = draft.originals(n.b, n.h);
  n = {few.batch, n.hq / n.h * few.heads, few.heads, n.hv / n.h * few.heads, 0, n.d, n.dv};
  const double most = std::min(kMostDeltaUpdates / state / readers_in(n), tokens);
  const double room = draft.room(usual, most, draft.enlargement("D"));
  n.length = draft.length("L", draft.size(), std::max(room, kLeastDeltaRoom));
  return n;
}

// `tensor` with each row scaled to the length that `length_of` gives it.
Tensor with_row_lengths(const Tensor& tensor, DType dtype,
                        const std::function<double(int64_t row)>& length_of) {
  std::vector<double> values = tensor.values();
  const int64_t width = tensor.dim(-1);
  for (int64_t row = 0; row * width < std::ssize(values); ++row) {
    const std::span<double> part(&values[row * width], static_cast<size_t>(width));
    const double norm = std::sqrt(std::inner_product(part.begin(), part.end(), part.begin(), 0.0));
    const double factor = norm > 0 ? length_of(row) / norm : 0;
    for (double& value : part) {
      value *= factor;
    }
  }
  return Tensor::from_values(dtype, tensor.shape(), values);
}

// Models with a beta normalize their keys, since the recurrence diverges where β·|k|² passes 2.
// Those of gated linear attention are about √D long.
double key_length(Draft& draft, const DeltaSizes& n) {
  return draft.has(Edge::long_keys) ? std::max(2.0, std::sqrt(static_cast<double>(n.d))) : 1;
}

void add_delta_keys(Draft& draft, const DeltaSizes& n) {
  const Fill direction = draft.fills<DeltaFills>().keys(draft);
  const Tensor k = draft.add("k", {n.b, n.h, n.length, n.d}, draft.dtype(), direction);
  const bool uneven = draft.is(kRandom) && draft.chance("short keys", 0.5);
  const uint64_t seed = draft.seed_for("key lengths");
  const double length = key_length(draft, n);
  k.copy_from(with_row_lengths(k, k.dtype(), [&](int64_t row) {
    return uneven ? 0.7 + 0.3 * signed_unit(mix(seed, row % n.length)) : length;
  }));
}

Fill delta_values(Draft& draft, const DeltaSizes& n, double size) {
  if (draft.probe().readout) {
    return one_hot(n.dv);
  }
  const Fill own = draft.fills<DeltaFills>().values;
  return own ? own : with_edges(draft, gaussian(), size);
}

Fill log_decays(Draft& draft, bool per_channel) {
  const auto fills = draft.fills<DeltaFills>();
  if (fills.log_decays) {
    return fills.log_decays;
  }
  // At a mean of 3, exp of a chunk's sum leaves f32 in 30 tokens; at 20, in five.
  const bool strong = fills.decay == Decay::strong;
  const bool lasting = fills.decay == Decay::lasting || draft.prefers("lasting");
  const double mean = strong    ? draft.one_of("decay", {20, 3})
                      : lasting ? 0.004
                                : draft.one_of("decay", {0.05, 0.05, 0.5, 0.004});
  return [=](const Element& e) {
    const double channel = per_channel ? 0.5 * static_cast<double>(1 + e[-1] % 3) : 1;
    return -2 * mean * channel * e.uniform();
  };
}

Fill betas(Draft& draft, double key_length) {
  const auto fills = draft.fills<DeltaFills>();
  if (fills.betas) {
    return fills.betas;
  }
  if (fills.equal_betas) {
    const double any = std::abs(signed_unit(draft.seed_for("any beta")));
    return constant(draft.one_of("beta level", {1, any, any, any / 16, 1 + 0.9 * any}));
  }
  return [=](const Element& e) { return e.uniform() / (key_length * key_length); };
}

void draw_gated_delta(Draft& draft) {
  choose_scale(draft, {"null", "0.125", "1", "0.3"}, 0.35);
  const bool packed = draw_packing(draft);
  const DeltaSizes n = draw_delta_sizes(draft, packed);
  draft.add("q", {n.b, n.hq, n.length, n.d}, draft.fills<DeltaFills>().queries);
  add_delta_keys(draft, n);
  const bool normalizes = draw_qk_norm(draft);
  if (normalizes) {
    vary_row_lengths(draft, /*by_token=*/!draft.fills<DeltaFills>().equal_betas);
  }
  // A state sums the values of up to a few hundred tokens.
  const double size = value_size(draft, 64);
  draft.add("v", {n.b, n.hv, n.length, n.dv}, delta_values(draft, n, size));
  if (draft.uses("log_decay", 0.75)) {
    // Most kernels have one for each head, and must not lose the few cases at real shapes.
    const std::string& edge = name_of(Edge::channel_decay);
    const bool per_channel =
        !contains(draft.limits().without, edge) && draft.chance(edge, draft.is_real() ? 0 : 0.3);
    draft.add_wide("log_decay",
                   per_channel ? Shape{n.b, n.hv, n.length, n.d} : Shape{n.b, n.hv, n.length},
                   log_decays(draft, per_channel));
  }
  if (const bool is_wide = has_wide_beta(draft); is_wide || draft.uses("beta", 0.75)) {
    draft.add("beta", {n.b, n.hv, n.length},
              is_wide ? accumulator_type(draft.dtype()) : draft.dtype(),
              betas(draft, normalizes ? 1 : key_length(draft, n)));
  }
  const int64_t states = packed ? add_offsets(draft, {{"cu_seqlens", {"L"}, n.length}}) : n.b;
  if (draft.uses("state_s", 0.4)) {
    draft.add_wide("state_s", {states, n.hv, n.d, n.dv}, gaussian(size));
  }
}

Case with_mapped_input(const Problem& problem, const std::string& name,
                       const std::function<double(double)>& function) {
  Case changed = problem.to_case();
  std::vector<double> values = problem.input(name).values();
  std::ranges::transform(values, values.begin(), function);
  changed.inputs[name] = Tensor::from_values(DType::f64, problem.input(name).shape(), values);
  return changed;
}

Conventions gated_delta_conventions(const Problem& problem) {
  Conventions found = {
      {"scale=1: it does not scale the queries", with_params(problem, {"scale=1"})},
      {"the default scale 1/√D: it ignores `scale`", with_params(problem, {"scale=null"})}};
  const bool normalizes = problem.params.flag("qk_norm");
  Case unit = problem.to_case();
  for (const auto& [name, what] : {std::pair("k", "k"), std::pair("q", "q and k")}) {
    unit.inputs[name] =
        with_row_lengths(problem.input(name), problem.storage, [](int64_t) { return 1.0; });
    if (!normalizes) {
      found.push_back({std::string(what) + " scaled to unit length first", unit});
    }
  }
  std::ranges::move(delta_specialty_readings(problem), std::back_inserter(found));
  if (problem.find("log_decay") != nullptr) {
    found.push_back(
        {"log_decay taken as a logarithm to base 2",
         with_mapped_input(problem, "log_decay", [](double x) { return x * std::numbers::ln2; })});
  }
  if (problem.find("beta") != nullptr) {
    found.push_back(
        {"beta passed through a sigmoid first",
         with_mapped_input(problem, "beta", [](double x) { return 1 / (1 + std::exp(-x)); })});
  }
  if (problem.find("state_s") != nullptr && problem.dim("D") == problem.dim("Dv")) {
    Case transposed = problem.to_case();
    transposed.inputs["state_s"] = problem.input("state_s").swap_axes(-1, -2);
    found.push_back({"the initial state read as [Dv,D]", transposed});
  }
  return found;
}

std::optional<std::string> delta_hidden_by(const Problem& problem, const Shape& row, int64_t key) {
  if (const auto own = own_sequence(problem, row[2]); own && !own->holds_key(key)) {
    return "cu_seqlens";
  }
  return key > row[2] ? std::optional<std::string>("causality") : std::nullopt;
}

}  // namespace

Suite gated_delta() {
  using namespace prefer;
  // The initial states then still count after several chunks.
  const Preferences packed = {cu_seqlens(true), state_s(true), log_decay(true), lasting(true)};
  Extras edges = with_each({Edge::huge_values, Edge::tiny_values, Edge::outlier_channels});
  edges.insert(edges.begin(), {{kEdgeValues, {Edge::long_keys, beta(false)}},
                               {kEdgeValues, {beta(true), Edge::long_keys}},
                               {kEdgeValues, {scale(true), Edge::negative_scale}}});
  return {.default_cases = 348,
          .draw = draw_gated_delta,
          .probes = delta_probes(),
          .real_shapes =
              {{kPrefill, {H(32), Hq(32), D(128), L(130), beta(true)}},  // Qwen3-Next
               {kMixed, packed.with({H(2), Hq(2), D(32), N(4), L(2100), beta(false)})},
               {kDecode, {B(17), H(8), Hq(8), D(64), L(1), state_s(true)}},
               {kWideAndLong, {H(1), Hq(1), D(128), L(520)}},
               {kManyAndLong, {B(2), H(16), Hq(16), D(8), L(1030)}},
               {kMixed, packed.with({H(1), Hq(1), D(64), N(3), L(1100)})},
               {kMixed, packed.with({H(4), Hq(4), D(8), N(9), L(4100)})},
               {kMixed, {cu_seqlens(true), H(8), Hq(8), D(16), N(65), L(520)}},
               {kPrefill, {H(4), Hq(4), D(256), Dv(512), L(17)}},
               {kPrefill, {H(4), Hq(64), D(16), L(130)}},
               {kDecode, {H(32), Hq(32), D(128), L(1), state_s(true)}},
               {kDecode, {B(260), H(2), Hq(2), D(16), L(2)}},
               {kWideAndLong, {H(1), Hq(1), D(64), L(2100), lasting(true)}},
               {kManyAndLong, {H(4), Hq(4), D(4), L(33000), lasting(true), state_s(true)}},
               {kPrefill, {log_decay(true), Edge::channel_decay, H(32), Hq(32), D(128), L(70)}},
               {kManyAndLong, {log_decay(true), Edge::channel_decay, H(8), Hq(8), D(8), L(1030)}},
               {kPrefill, {B(2), H(16), Hq(16), D(32), L(70)}, "strides"}},
          .real_shapes_with_gradients = {{kPrefill, {B(5), H(16), Hq(16), D(8), L(17)}},
                                         {kPrefill, {H(1), Hq(1), D(4), L(260)}}},
          .specialty_shapes = delta_specialty_shapes(),
          .specialty_shapes_with_gradients = delta_specialty_shapes_with_gradients(),
          .edges = edges,
          .probes_by_dim = {{"N", {kPacked.up_to(Size::large)}}},
          .conventions = gated_delta_conventions,
          .hidden_by = delta_hidden_by};
}

}  // namespace attncheck::suites
