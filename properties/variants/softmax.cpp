#include <algorithm>
#include <cmath>

#include "core/weighting.h"
#include "properties/checks/state_carry.h"
#include "properties/checks/unused_keys.h"
#include "properties/variants/magnitudes.h"
#include "properties/variants/packing.h"
#include "properties/variants/parts.h"
#include "properties/variants/softmax_diagnosis.h"
#include "properties/variants/softmax_probes.h"
#include "properties/variants/softmax_quantizers.h"
#include "properties/variants/softmax_specialties.h"
#include "properties/variants/softmax_storage.h"
#include "properties/variants/softmax_weighting.h"

namespace attncheck::suites {
namespace {

using Sizes = SoftmaxSizes;

// At real shapes, a case has the options that would shorten its rows only if it asks for them.
double option_rarity(const Draft& draft) {
  return draft.is_real() ? 0 : 1;
}

// Whether the last query can stand at the last key.
bool aligns_to_the_end(const Draft& draft) {
  return draft.is_fixed("align") ? draft.fixed().text("align") == "bottom_right"
                                 : draft.accepts("align");
}

Names windows_for(const Draft& draft) {
  if (Names own = draft.fills<SoftmaxFills>().windows; !own.empty()) {
    return own;
  }
  return draft.size() <= Size::small ? Names{"null", "0", "1", "2", "4", "16", "31"}
                                     : Names{"null", "0", "4", "63", "64", "128", "300"};
}

void choose_softmax_params(Draft& draft) {
  // From the top left, a few causal queries would see only the first few of many keys.
  const bool few_queries = draft.is_real() && draft.prefers("Lq");
  draft.flag("causal", !few_queries ? 0.45 : aligns_to_the_end(draft) ? 0.75 : 0);
  const Names windows = windows_for(draft);
  draft.choose("window_left", windows, 0.25 * option_rarity(draft));
  draft.choose("window_right", windows, 0.15 * option_rarity(draft));
  if (draft.accepts("align") || draft.is_fixed("align")) {
    draft.choose("align", {"top_left", "bottom_right"}, few_queries ? 1 : 0.55);
  }
  choose_scale(draft, {"null", "0.125", "0.3", "0.05"}, 0.35);
  draft.choose("softcap", {"0", "1.5", "5", "30", "50"}, 0.2);
  draft.choose("lse_base", {"e", "2"}, 0.15);
  draft.choose("lse_empty", {"-inf", "inf"}, 0.15);
  choose_weighting(draft);
}

void add_sequences(Draft& draft, const Sizes& n) {
  if (n.lq != n.lk || draft.uses("cu_seqlens_k", 0.6)) {
    add_offsets(draft, {{"cu_seqlens", {"Lq"}, n.lq, /*decodes=*/draft.prefers("decodes")},
                        {"cu_seqlens_k", {"Lk"}, n.lk}});
  } else {
    add_offsets(draft, {{"cu_seqlens", {"Lq", "Lk"}, n.lq}});
  }
}

// An additive mask. Where a row is padding throughout, rounding may give it any weights, but no
// NaN.
void add_lowest_bias(Draft& draft, const Sizes& n) {
  const double lowest = lowest_number(draft.dtype());
  // It has only three cases, of which two are sure to hold the lowest number itself.
  const double other = draft.size() == Size::medium ? std::max(lowest, -1e9) : lowest;
  const double level = draft.one_of("mask level", {lowest, other});
  // Such rows would leave no gradient to judge.
  const bool whole_rows = !draft.has_gradients();
  draft.add("bias", {n.b, 1, n.lq, n.lk}, [=](const Element& e) {
    const bool is_padding = whole_rows ? e[-2] % 5 == 1 || e[-1] < e[0] * n.lk / 8 : false;
    return is_padding || (e[-1] > 0 && e.below(4) == 0) ? level : 0;
  });
}

void add_key_limits(Draft& draft, const Sizes& n) {
  const Shape scores = {n.b, n.hq, n.lq, n.lk};
  const auto fills = draft.fills<SoftmaxFills>();
  const double rarity = fills.lengths == SoftmaxFills::Lengths::long_square ? 0 : 1;
  if (draft.uses("mask", 0.25 * rarity * option_rarity(draft))) {
    add_mask(draft, scores);
  }
  const bool has_bias = draft.uses("bias", 0.2 * rarity * option_rarity(draft));
  if (has_bias && draft.has(Edge::lowest_bias)) {
    add_lowest_bias(draft, n);
  } else if (has_bias) {
    const double spread = fills.bias_spread;
    const double level = fills.bias_levels.empty() ? draw_score_shift(draft, n)
                                                   : draft.one_of("bias level", fills.bias_levels);
    const double hidden = draft.chance("bias hides", 0.3) ? 0.3 : 0;
    draft.add("bias", broadcast_shape(draft, "bias", scores), [=](const Element& e) {
      return static_cast<double>(e.below(1000)) < 1000 * hidden ? -INFINITY
                                                                : level + spread * e.normal();
    });
  }
  if (draft.uses("kv_len", 0.2 * rarity)) {
    draft.add("kv_len", {n.b}, DType::i64, [&](const Element& e) {
      const Shape counts = {n.lk,         0,       n.lk - 1, n.lk - 1, n.lk / 2, n.lk / 2 + 1,
                            n.lk * 7 / 8, n.lk / 3};
      // A long case is of no use unless some sequence is long.
      const int64_t count =
          draft.is_real() && e[0] == 0 ? n.lk - 1 : counts[e.below(std::ssize(counts))];
      return static_cast<double>(std::clamp<int64_t>(count, 0, n.lk));
    });
  }
}

void add_head_terms(Draft& draft, const Sizes& n) {
  // The gradient of a sink is a sum over the batch, which copies would not spare the oracle.
  if (!has_sigmoid_weights(draft.params()) &&
      draft.uses("sinks", draft.has_gradients() ? 0.2 * option_rarity(draft) : 0.2)) {
    const double level =
        draft.has_gradients() ? draft.fills<SoftmaxFills>().sink_level_with_gradients : 1;
    draft.add_wide("sinks", {n.hq}, gaussian(2, level));
  }
  if (draft.uses("alibi_slopes", 0.2 * option_rarity(draft))) {
    // Gentle enough that the farthest keys still count. Those of models run from 2^-1/2 to 2^-8.
    const double steepest = 8 / static_cast<double>(std::max<int64_t>({n.lq, n.lk, 16}));
    draft.add_wide("alibi_slopes", {n.hq}, [=, real = draft.is_real()](const Element& e) {
      return real ? std::ldexp(0.7, -static_cast<int>(e[0] % 2 == 0 ? e[0] % 8 : e.below(8)))
                  : steepest * (0.1 + e.uniform());
    });
  }
}

void draw_softmax(Draft& draft) {
  choose_softmax_params(draft);
  choose_storage(draft);
  const bool packed = draw_packing(draft);
  const Sizes n = draw_softmax_sizes(draft, packed);
  const auto fills = draft.fills<SoftmaxFills>();
  fills.scores(draft, n);
  draft.add("v", {n.b, n.hkv, n.lk, n.dv}, fills.values(draft, n));
  if (packed) {
    add_sequences(draft, n);
  } else {
    add_key_limits(draft, n);
  }
  add_head_terms(draft, n);
  add_specialties(draft, n);
  add_dropout_pattern(draft, n);
}

}  // namespace

Suite softmax() {
  using namespace prefer;
  const Preferences long_rows = {window_left(false), more_queries_than_keys(false)};
  Extras edges = with_each({Edge::huge_values, Edge::tiny_values, Edge::huge_keys,
                            Edge::outlier_channels, Edge::zero_rows});
  // A negative scale under a causal mask is left to the promise scale-sign.
  edges.insert(edges.begin(),
               {{kEdgeValues, {scale(true), Edge::negative_scale, softcap(false), causal(false)}},
                {kEdgeValues, {bias(true), Edge::lowest_bias, lengths_differ(false)}},
                {kEdgeValues, {scale(true), Edge::negative_scale, causal(false)}}});
  Extras specialty_shapes = softmax_specialty_shapes();
  std::ranges::copy(softmax_storage_shapes(), std::back_inserter(specialty_shapes));
  return {.default_cases = 600,
          .draw = draw_softmax,
          .probes = softmax_probes(),
          .preferred_by_property = {{"state-carry", {kv_len(false)}},
                                    {"determinism", long_rows},
                                    {"batch-invariance", long_rows},
                                    {"strides", {Dv_differs(false)}},
                                    {"hidden-keys", {mask(true)}},
                                    {"unused-nan", {kv_len(true), cu_seqlens(false)}},
                                    {"hidden-nan", {kv_len(true)}},
                                    {"hidden-bits", {causal(true)}},
                                    {"scale-sign", {causal(true), lengths_differ(false)}}},
          .largest_with_gradients = Size::very_large,
          .backward_probes = softmax_backward_probes(),
          .real_shapes = softmax_real_shapes(),
          .real_shapes_with_gradients = softmax_real_shapes_with_gradients(),
          .specialty_shapes = specialty_shapes,
          .specialty_shapes_with_gradients = softmax_specialty_shapes_with_gradients(),
          .for_quantizers = softmax_shapes_for_quantizers(),
          .shapes_within = softmax_shapes_within,
          .edges = edges,
          .probes_by_dim = softmax_probes_by_dim(),
          .store = store_softmax_inputs,
          .checks = {{"state-carry", softmax_state_carry}},
          .conceal_unused = unused_softmax_keys,
          .idle_features = idle_windows,
          .conventions = softmax_conventions,
          .hidden_by = softmax_hidden_by};
}

}  // namespace attncheck::suites
