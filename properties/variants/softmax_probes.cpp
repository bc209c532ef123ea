#include "properties/variants/softmax_probes.h"

#include <algorithm>
#include <cmath>

#include "properties/variants/magnitudes.h"
#include "properties/variants/parts.h"
#include "properties/variants/softmax_specialties.h"

namespace attncheck::suites {
namespace {

using Lengths = SoftmaxFills::Lengths;

// Past the range of exp.
constexpr double kFarScore = 128;

// The first channel of q and k sets every score to about `level`. With `apart`, keys lie whole
// steps of level/64 from each other, which keeps the budget sharp however large the level is.
void add_scores_near(Draft& draft, const SoftmaxSizes& n, double level, bool apart) {
  const double scale = scale_of(draft, n);
  const double root = std::exp2(std::ceil(std::ilogb(std::abs(level / scale)) / 2.0));
  draft.add("q", {n.b, n.hq, n.lq, n.d},
            [=](const Element& e) { return e[-1] == 0 ? root : e.normal(); });
  draft.add("k", {n.b, n.hkv, n.lk, n.d}, [=](const Element& e) {
    // 37 steps through all residues of the prime 71, the most keys that a small case has.
    const double step = apart ? static_cast<double>(e[-2] * 37 % 71) / 64 : 0;
    return e[-1] == 0 ? level / scale / root * (1 + step) : e.normal();
  });
}

void add_lowest_scores(Draft& draft, const SoftmaxSizes& n) {
  // Below the -1e4, -5e4 and -65504 that stand in for -inf.
  add_scores_near(draft, n, -2.5e5, /*apart=*/true);
}

void add_scores_past_the_softcap(Draft& draft, const SoftmaxSizes& n) {
  // tanh's argument passes the range of exp.
  const double level = 96 * std::max(1.0, draft.params().real("softcap"));
  add_scores_near(draft, n, draft.chance("low", 0.3) ? -level : level, /*apart=*/false);
}

template <int Sign>
void add_far_scores(Draft& draft, const SoftmaxSizes& n) {
  // At 2e4 the rounding of lse would leave no gradient to judge.
  const double level =
      draft.has_gradients() ? kFarScore : draft.one_of("level", {kFarScore, kFarScore, 2e4});
  const bool apart =
      level > kFarScore || (draft.size() <= Size::small && draft.chance("apart", 0.5));
  add_scores_near(draft, n, Sign * level, apart);
}

// Scores that depend on the key alone.
void add_scores_by_key(Draft& draft, const SoftmaxSizes& n, const Fill& score) {
  const double scale = scale_of(draft, n);
  draft.add("q", {n.b, n.hq, n.lq, n.d}, [](const Element& e) { return e[-1] == 0 ? 1 : 0; });
  draft.add("k", {n.b, n.hkv, n.lk, n.d},
            [&](const Element& e) { return e[-1] == 0 ? score(e) / scale : e.normal(); });
}

void add_dominant_key(Draft& draft, const SoftmaxSizes& n) {
  // Each faint key has a weight of 4e-5, and together they may outweigh the dominant one.
  const int64_t dominant = draft.chance("dominant key is late", 0.5) ? n.lk * 3 / 4 : 0;
  add_scores_by_key(draft, n, [=](const Element& e) { return e[-2] == dominant ? 10 : 0; });
}

// The maximum moves in every tile.
void add_rising_scores(Draft& draft, const SoftmaxSizes& n) {
  const auto keys = static_cast<double>(n.lk);
  add_scores_by_key(draft, n,
                    [=](const Element& e) { return 16 * static_cast<double>(e[-2]) / keys; });
}

// The last key is the one that causality, windows and lengths hide most often.
void add_loud_last_key(Draft& draft, const SoftmaxSizes& n) {
  add_scores_by_key(draft, n,
                    [=](const Element& e) { return e[-2] == n.lk - 1 ? 200 : e.normal(); });
}

// Gaussian queries and keys whose scores have this deviation.
void add_spread_scores(Draft& draft, const SoftmaxSizes& n, double spread) {
  const double root_d = std::sqrt(static_cast<double>(n.d));
  const double keys_gain = key_size(draft);
  const double deviation = spread == 0 ? 0 : spread / (scale_of(draft, n) * root_d) / keys_gain;
  draft.add("q", {n.b, n.hq, n.lq, n.d}, gaussian(deviation));
  draft.add("k", {n.b, n.hkv, n.lk, n.d}, with_edges(draft, gaussian(), keys_gain));
}

void add_peaked_scores(Draft& draft, const SoftmaxSizes& n) {
  add_spread_scores(draft, n, draft.one_of("peak", {3, 6}));
}

void add_scores_at_the_softcap(Draft& draft, const SoftmaxSizes& n) {
  const double softcap = draft.params().real("softcap");
  // A score_mod may have a cap of its own. Those of models are 30 and 50.
  const bool may_cap = softcap == 0 && draft.is_fixed(kScoreMod);
  add_spread_scores(draft, n,
                    may_cap ? draft.one_of("spread", {15, 25}) : std::max(1.0, softcap / 2));
}

// The queries are 0, so that only the bias and the slopes tell the keys apart.
void add_flat_scores(Draft& draft, const SoftmaxSizes& n) {
  add_spread_scores(draft, n, 0);
}

void add_constant_scores(Draft& draft, const SoftmaxSizes& n) {
  draft.add("q", {n.b, n.hq, n.lq, n.d}, constant(0.3));
  draft.add("k", {n.b, n.hkv, n.lk, n.d}, constant(0.7));
}

Fill offset_values(Draft& draft, const SoftmaxSizes& /*n*/) {
  return gaussian(1, draft.one_of("offset", {8, 100}));
}

Fill equal_values(Draft& draft, const SoftmaxSizes& /*n*/) {
  // 2,048 terms of 64 overflow an f16 sum; 1.1 makes every addition round.
  return constant(draft.one_of("value", {1.1, 64}));
}

// Without them, the scores' gradients over very many keys would be subnormal in f16.
Fill loud_values(Draft& /*draft*/, const SoftmaxSizes& /*n*/) {
  return gaussian(64);
}

// They are a few in a thousand, yet they alone make the output.
Fill values_of_the_last_keys(Draft& /*draft*/, const SoftmaxSizes& n) {
  const int64_t first = n.lk - std::max<int64_t>(1, n.lk / 256);
  return [=](const Element& e) { return e[-2] >= first ? 64 + e.normal() : 0; };
}

Preferences causal_square() {
  using namespace prefer;
  return {causal(true), window_left(false), lengths_differ(false), kv_len(false)};
}

// Nothing hides a key or makes it fade.
Preferences whole_rows() {
  using namespace prefer;
  return {causal(false), window_left(false), window_right(false),
          kv_len(false), mask(false),        alibi_slopes(false)};
}

Preferences long_whole_rows() {
  return whole_rows().with({prefer::more_queries_than_keys(false)});
}

Probe causal_readout() {
  return {.name = "causal readout", .largest = Size::large, .readout = true};
}

Probe softmax_edge_readout() {
  return kEdgeReadout.filling(SoftmaxFills{.scores = add_flat_scores});
}

Probe peaked_scores() {
  return {
      .name = "peaked scores", .graded = true, .fills = SoftmaxFills{.scores = add_peaked_scores}};
}

Probe last_keys() {
  return {.name = "last keys",
          .largest = Size::huge,
          .preferred = long_whole_rows(),
          .fills = SoftmaxFills{.values = values_of_the_last_keys}};
}

// Which keys each query sees.
std::vector<Probe> visibility_probes() {
  using namespace prefer;
  const Probe masked{.name = "mask readout", .readout = true};
  const Probe window{.name = "window readout", .readout = true};
  return {masked.up_to(Size::very_large),
          masked.up_to(Size::small).preferring({mask(true), empty_rows(true)}),
          masked.from(Size::medium).preferring({mask(true), left_padding(true)}),
          causal_readout().from(Size::medium).preferring(causal_square()),
          softmax_edge_readout().from(Size::large).up_to(Size::large).preferring(causal_square()),
          long_window_readout(),
          {.name = "corner readout",
           .preferred = {causal(true), lengths_differ(true)},
           .readout = true},
          window.up_to(Size::large).preferring({window_left(true)}),
          window.preferring({window_right(true), causal(false)}),
          {.name = "packed readout",
           .preferred = {cu_seqlens(true), causal(true), align("bottom_right")},
           .readout = true},
          kPacked.up_to(Size::small)
              .preferring({cu_seqlens(true), cu_seqlens_k(true), lengths_differ(false)})};
}

// How scores become weights.
std::vector<Probe> score_probes() {
  using namespace prefer;
  // A sink far above every score would leave no gradient.
  const Probe very_low{
      .name = "very low scores",
      .largest = Size::small,
      .fills = SoftmaxFills{.scores = add_far_scores<-1>, .sink_level_with_gradients = -kFarScore}};
  // At 2.5e5 an lse in f32 gives no weights.
  const Probe lowest{.name = "lowest scores",
                     .largest = Size::small,
                     .forward_only = true,
                     .fills = SoftmaxFills{.scores = add_lowest_scores}};
  return {{.name = "exact readout",
           .preferred = {bias(true)},
           .readout = true,
           .fills = SoftmaxFills{.scores = add_flat_scores, .bias_spread = 3}},
          peaked_scores(),
          {.name = "exact scores",
           .preferred = {bias(true)},
           .fills =
               SoftmaxFills{
                   .scores = add_flat_scores, .bias_spread = 3, .bias_levels = {0, -120, 100}}},
          {.name = "scores at the softcap",
           .largest = Size::small,
           .preferred = {softcap(true)},
           .fills = SoftmaxFills{.scores = add_scores_at_the_softcap}},
          {.name = "scores past the softcap",
           .largest = Size::small,
           .preferred = {softcap(1.5)},
           .fills = SoftmaxFills{.scores = add_scores_past_the_softcap}},
          very_low.preferring({softcap(false)}),
          lowest.preferring({softcap(false), sinks(false)}),
          lowest.preferring({softcap(false), causal(true), sinks(false)}),
          very_low.preferring({softcap(false), sinks(true)})};
}

std::vector<Probe> shape_probes() {
  using namespace prefer;
  const Probe one_query{
      .name = "one query", .graded = true, .fills = SoftmaxFills{.lengths = Lengths::one_query}};
  return {one_query.up_to(Size::very_large), one_query.preferring({causal(true)}),
          one_query.up_to(Size::small).preferring({causal(true), align("top_left")}), kAwkwardHeads,
          kAwkwardHeads.from(Size::small).up_to(Size::small)};
}

// A row's running maximum and its sums. Equal values leave the scores no gradient.
std::vector<Probe> row_probes() {
  using namespace prefer;
  Probe constants =
      kConstants.filling(SoftmaxFills{.scores = add_constant_scores, .values = equal_values});
  constants.forward_only = true;
  return {{.name = "very high scores",
           .largest = Size::small,
           .preferred = {softcap(false)},
           .fills = SoftmaxFills{.scores = add_far_scores<1>}},
          {.name = "loud hidden key",
           .preferred = {causal(true), softcap(false)},
           .fills = SoftmaxFills{.scores = add_loud_last_key}},
          {.name = "dominant key",
           .largest = Size::very_large,
           .preferred = {softcap(false)},
           .fills = SoftmaxFills{.scores = add_dominant_key, .values = offset_values}},
          {.name = "rising scores",
           .largest = Size::large,
           .fills = SoftmaxFills{.scores = add_rising_scores}},
          kOffsetValues.filling(SoftmaxFills{.values = offset_values}),
          {.name = "flat scores",
           .largest = Size::huge,
           .preferred = long_whole_rows(),
           .forward_only = true,
           .fills = SoftmaxFills{.scores = add_flat_scores, .values = equal_values}},
          last_keys(),
          constants.up_to(Size::very_large),
          {.name = "long square",
           .largest = Size::very_large,
           .preferred = causal_square(),
           .tilted = true,
           .fills = SoftmaxFills{.lengths = Lengths::long_square, .scores = add_flat_scores}}};
}

}  // namespace

double scale_of(const Draft& draft, const SoftmaxSizes& n) {
  const Params& params = draft.params();
  const bool has_scale = params.is_set("scale") && params.real("scale") != 0;
  return has_scale ? params.real("scale") : 1 / std::sqrt(static_cast<double>(n.d));
}

void add_gaussian_scores(Draft& draft, const SoftmaxSizes& n) {
  double spread = 1;
  if (draft.is_real()) {
    // A few keys then carry each row, and heads and splits differ widely in their lse.
    spread = draft.one_of("peak", {2, 1, 3});
  } else if (draft.is(kEdgeValues) && scale_of(draft, n) < 0) {
    // At 30, a maximum that is taken at the wrong end is past the range of exp.
    spread = draft.one_of("peak", {30, 30, 1});
  } else if (draft.is_fixed(kScoreMod)) {
    // Where it bends is not known, and scores near 0 would hardly show that.
    spread = draft.one_of("peak", {1, 1, 3, 6});
  }
  add_spread_scores(draft, n, spread);
}

Fill usual_softmax_values(Draft& draft, const SoftmaxSizes& n) {
  if (draft.probe().tilted) {
    return tilted_one_hot(n.dv, n.lk, /*growing=*/!draft.params().is_set("window_left"));
  }
  if (draft.probe().readout) {
    return one_hot(n.dv);
  }
  if (draft.is_real() && draft.chance("loud ends", 0.5)) {
    // The first and the last key then make about an eighth of a row each, however long it is.
    const double gain = std::clamp(static_cast<double>(n.lk) / 8, 1.0, 2048.0);
    return
        [=](const Element& e) { return e.normal() * (e[-2] == 0 || e[-2] == n.lk - 1 ? gain : 1); };
  }
  // A backward pass sums values over the channels.
  return with_edges(draft, gaussian(), value_size(draft, draft.has_gradients() ? 256 : 1));
}

Probe selection_readout() {
  return {.name = "selection readout",
          .largest = Size::large,
          .readout = true,
          .fills = SoftmaxFills{.scores = add_flat_scores}};
}

Probe long_window_readout() {
  using namespace prefer;
  return {.name = "long window readout",
          .smallest = Size::large,
          .largest = Size::large,
          .preferred = {window_left(true), lengths_differ(false), mask(false), kv_len(false)},
          .readout = true,
          .tilted = true,
          .fills = SoftmaxFills{.windows = {"null", "128", "255", "256", "300", "300", "448"},
                                .scores = add_flat_scores}};
}

std::vector<Probe> softmax_probes() {
  std::vector<Probe> probes = {kRandom.up_to(Size::huge), kRandom.up_to(Size::small)};
  for (const auto& group : {visibility_probes(), score_probes(), shape_probes(), row_probes()}) {
    probes.insert(probes.end(), group.begin(), group.end());
  }
  return probes;
}

std::vector<Probe> softmax_backward_probes() {
  using namespace prefer;
  const auto long_sums = [](const char* name, const SoftmaxFills& fills) -> Probe {
    return {.name = name,
            .smallest = Size::huge,
            .largest = Size::huge,
            .preferred = whole_rows().with({bias(false), softcap(false), scale(false)}),
            .graded = true,
            .fills = fills};
  };
  return {long_sums("sums over keys", {.lengths = Lengths::sums_over_keys, .values = loud_values}),
          long_sums("sums over queries", {.lengths = Lengths::sums_over_queries})};
}

ProbesByDim softmax_probes_by_dim() {
  using namespace prefer;
  const Preferences every_key = long_whole_rows().with({lengths_differ(true), bias(false)});
  const Preferences tall = {lengths_differ(true), more_queries_than_keys(true)};
  return {
      {"Lk",
       {last_keys().preferring(every_key), peaked_scores().up_to(Size::huge).preferring(every_key),
        softmax_edge_readout().up_to(Size::huge).preferring({more_queries_than_keys(false)})}},
      {"Lq",
       {kRandom.up_to(Size::very_large).preferring(tall),
        causal_readout().up_to(Size::very_large).preferring(tall)}},
      {"K", list_probes()},
      {"N", {kPacked.up_to(Size::large)}}};
}

}  // namespace attncheck::suites
