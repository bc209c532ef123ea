#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "properties/checks/state_carry.h"
#include "properties/checks/unused_keys.h"
#include "properties/variants/magnitudes.h"
#include "properties/variants/packing.h"
#include "properties/variants/parts.h"
#include "properties/variants/softmax_diagnosis.h"
#include "properties/variants/softmax_sizes.h"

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
  if (draft.is("long window readout")) {
    return {"null", "128", "255", "256", "300", "300", "448"};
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
}

// The first channel of q and k sets every score to about `level`. With `apart`, keys lie whole
// steps of level/64 from each other, which keeps the budget sharp however large the level is.
void add_scores_near(Draft& draft, const Sizes& n, double scale, double level, bool apart) {
  const double root = std::exp2(std::ceil(std::ilogb(std::abs(level / scale)) / 2.0));
  draft.add("q", {n.b, n.hq, n.lq, n.d},
            [=](const Element& e) { return e[-1] == 0 ? root : e.normal(); });
  draft.add("k", {n.b, n.hkv, n.lk, n.d}, [=](const Element& e) {
    // 37 steps through all residues of the prime 71, the most keys that a small case has.
    const double step = apart ? static_cast<double>(e[-2] * 37 % 71) / 64 : 0;
    return e[-1] == 0 ? level / scale / root * (1 + step) : e.normal();
  });
}

// Scores that depend on the key alone.
void add_scores_by_key(Draft& draft, const Sizes& n, double scale, const Fill& score) {
  draft.add("q", {n.b, n.hq, n.lq, n.d}, [](const Element& e) { return e[-1] == 0 ? 1 : 0; });
  draft.add("k", {n.b, n.hkv, n.lk, n.d},
            [&](const Element& e) { return e[-1] == 0 ? score(e) / scale : e.normal(); });
}

void add_queries_and_keys(Draft& draft, const Sizes& n) {
  const Params& params = draft.params();
  const double root_d = std::sqrt(static_cast<double>(n.d));
  const bool has_scale = params.is_set("scale") && params.real("scale") != 0;
  const double scale = has_scale ? params.real("scale") : 1 / root_d;
  const auto keys = static_cast<double>(n.lk);
  if (draft.is("lowest scores")) {
    // Below the -1e4, -5e4 and -65504 that stand in for -inf.
    return add_scores_near(draft, n, scale, -2.5e5, /*apart=*/true);
  }
  if (draft.is("scores past the softcap")) {
    // tanh's argument passes the range of exp.
    const double level = 96 * std::max(1.0, params.real("softcap"));
    return add_scores_near(draft, n, scale, draft.chance("low", 0.3) ? -level : level, false);
  }
  if (draft.is("very low scores") || draft.is("very high scores")) {
    // Past the range of exp. At 2e4 the rounding of lse would leave no gradient to judge.
    const double level = draft.has_gradients() ? 128 : draft.one_of("level", {128, 128, 2e4});
    const bool apart = level > 128 || (draft.size() <= Size::small && draft.chance("apart", 0.5));
    return add_scores_near(draft, n, scale, draft.is("very low scores") ? -level : level, apart);
  }
  if (draft.is("dominant key")) {
    // Each faint key has a weight of 4e-5, and together they may outweigh the dominant one.
    const int64_t dominant = draft.chance("dominant key is late", 0.5) ? n.lk * 3 / 4 : 0;
    return add_scores_by_key(draft, n, scale,
                             [=](const Element& e) { return e[-2] == dominant ? 10 : 0; });
  }
  if (draft.is("rising scores")) {
    // The maximum moves in every tile.
    return add_scores_by_key(
        draft, n, scale, [=](const Element& e) { return 16 * static_cast<double>(e[-2]) / keys; });
  }
  if (draft.is("loud hidden key")) {
    // The last key is the one that causality, windows and lengths hide most often.
    return add_scores_by_key(
        draft, n, scale, [=](const Element& e) { return e[-2] == n.lk - 1 ? 200 : e.normal(); });
  }
  double spread = 1;
  if (draft.is("peaked scores")) {
    spread = draft.one_of("peak", {3, 6});
  } else if (draft.is("scores at the softcap")) {
    spread = std::max(1.0, params.real("softcap") / 2);
  } else if (draft.is_real()) {
    // A few keys then carry each row, and heads and splits differ widely in their lse.
    spread = draft.one_of("peak", {2, 1, 3});
  } else if (draft.is(kEdgeValues) && scale < 0) {
    // At 30, a maximum that is taken at the wrong end is past the range of exp.
    spread = draft.one_of("peak", {30, 30, 1});
  }
  const bool no_query =
      draft.is("flat scores") || draft.probe().starts_with("exact") || is_tilted(draft);
  const bool constants = draft.is("constants");
  const double keys_gain = key_size(draft);
  const double deviation = no_query ? 0 : spread / (scale * root_d) / keys_gain;
  draft.add("q", {n.b, n.hq, n.lq, n.d}, constants ? constant(0.3) : gaussian(deviation));
  draft.add("k", {n.b, n.hkv, n.lk, n.d},
            constants ? constant(0.7) : with_edges(draft, gaussian(), keys_gain));
}

Fill values_for(Draft& draft, const Sizes& n) {
  if (is_tilted(draft)) {
    return tilted_one_hot(n.dv, n.lk, /*growing=*/!draft.params().is_set("window_left"));
  }
  if (draft.probe().ends_with("readout")) {
    return one_hot(n.dv);
  }
  if (draft.is("offset values") || draft.is("dominant key")) {
    return gaussian(1, draft.one_of("offset", {8, 100}));
  }
  if (draft.is("flat scores") || draft.is("constants")) {
    // 2,048 terms of 64 overflow an f16 sum; 1.1 makes every addition round.
    return constant(draft.one_of("value", {1.1, 64}));
  }
  if (draft.is("sums over keys")) {
    // The scores' gradients would otherwise be subnormal in f16.
    return gaussian(64);
  }
  if (draft.is("last keys")) {
    // They are a few in a thousand, yet they alone make the output.
    const int64_t first = n.lk - std::max<int64_t>(1, n.lk / 256);
    return [=](const Element& e) { return e[-2] >= first ? 64 + e.normal() : 0; };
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
  const double level = draft.one_of("mask level", {lowest, lowest, std::max(lowest, -1e9)});
  // Such rows would leave no gradient to judge.
  const bool whole_rows = !draft.has_gradients();
  draft.add("bias", {n.b, 1, n.lq, n.lk}, [=](const Element& e) {
    const bool is_padding = whole_rows ? e[-2] % 5 == 1 || e[-1] < e[0] * n.lk / 8 : false;
    return is_padding || (e[-1] > 0 && e.below(4) == 0) ? level : 0;
  });
}

void add_key_limits(Draft& draft, const Sizes& n) {
  const Shape scores = {n.b, n.hq, n.lq, n.lk};
  const double rarity = draft.is("long square") ? 0 : 1;
  if (draft.uses("mask", 0.25 * rarity * option_rarity(draft))) {
    add_mask(draft, scores);
  }
  const bool has_bias = draft.uses("bias", 0.2 * rarity * option_rarity(draft));
  if (has_bias && draft.has(Edge::lowest_bias)) {
    add_lowest_bias(draft, n);
  } else if (has_bias) {
    const double spread = draft.probe().starts_with("exact") ? 3 : 1;
    const double level = draft.is("exact scores") ? draft.one_of("bias level", {0, -120, 100}) : 0;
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
      return static_cast<double>(std::clamp<int64_t>(counts[e.below(std::ssize(counts))], 0, n.lk));
    });
  }
}

void add_head_terms(Draft& draft, const Sizes& n) {
  // The gradient of a sink is a sum over the batch, which copies would not spare the oracle.
  if (draft.uses("sinks", draft.has_gradients() ? 0.2 * option_rarity(draft) : 0.2)) {
    // A sink far above every score would leave no gradient.
    const bool low = draft.has_gradients() && draft.is("very low scores");
    draft.add_wide("sinks", {n.hq}, gaussian(2, low ? -128 : 1));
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
  const bool packed = draw_packing(draft);
  const Sizes n = draw_softmax_sizes(draft, packed);
  add_queries_and_keys(draft, n);
  draft.add("v", {n.b, n.hkv, n.lk, n.dv}, values_for(draft, n));
  if (packed) {
    add_sequences(draft, n);
  } else {
    add_key_limits(draft, n);
  }
  add_head_terms(draft, n);
}

}  // namespace

Suite softmax() {
  const std::string uncapped = R"({"softcap": false})";
  const std::string all_keys =
      R"({"causal": false, "window_left": false, "window_right": false, "kv_len": false,
          "mask": false, "alibi_slopes": false, "more queries than keys": false})";
  const std::string plain =
      R"({"causal": false, "window_left": false, "window_right": false, "kv_len": false,
          "mask": false, "bias": false, "alibi_slopes": false, "softcap": false, "scale": false})";
  const std::string causal_square =
      R"({"causal": true, "window_left": false, "lengths differ": false, "kv_len": false})";
  const std::string long_rows = R"({"window_left": false, "more queries than keys": false})";
  const std::string long_window =
      R"({"window_left": true, "lengths differ": false, "mask": false, "kv_len": false})";
  const std::string tall = R"({"lengths differ": true, "more queries than keys": true})";
  const std::string every_key =
      Params::parse(all_keys)
          .merged(Params::parse(R"({"lengths differ": true, "bias": false})"))
          .json()
          .dump();
  Extras edges = with_each({Edge::huge_values, Edge::tiny_values, Edge::huge_keys,
                            Edge::outlier_channels, Edge::zero_rows});
  // A negative scale under a causal mask is left to the promise scale-sign.
  edges.insert(edges.begin(),
               {{kEdgeValues, "scale=true, negative-scale=true, softcap=false, causal=false"},
                {kEdgeValues, "bias=true, lowest-bias=true"},
                {kEdgeValues, "scale=true, negative-scale=true, causal=false"}});
  return {
      .default_cases = 600,
      .draw = draw_softmax,
      .probes = {{"random", Size::huge, "{}", kGraded},
                 {"random", Size::small, "{}", kGraded},
                 {"mask readout", Size::very_large},
                 {"mask readout", Size::small, R"({"mask": true, "empty rows": true})"},
                 {"mask readout", Size::medium, R"({"mask": true, "left padding": true})", false,
                  Size::medium},
                 {"causal readout", Size::large, causal_square, false, Size::medium},
                 {"edge readout", Size::large, causal_square, false, Size::large},
                 {"long window readout", Size::large, long_window, false, Size::large},
                 {"corner readout", Size::medium, R"({"causal": true, "lengths differ": true})"},
                 {"window readout", Size::large, R"({"window_left": true})"},
                 {"window readout", Size::medium, R"({"window_right": true, "causal": false})"},
                 {"packed readout", Size::medium,
                  R"({"cu_seqlens": true, "causal": true, "align": "bottom_right"})"},
                 {"packed", Size::small,
                  R"({"cu_seqlens": true, "cu_seqlens_k": true, "lengths differ": false})",
                  kGraded},
                 {"exact readout", Size::medium, R"({"bias": true})"},
                 {"peaked scores", Size::medium, "{}", kGraded},
                 {"exact scores", Size::medium, R"({"bias": true})"},
                 {"scores at the softcap", Size::small, R"({"softcap": true})"},
                 {"scores past the softcap", Size::small, R"({"softcap": 1.5})"},
                 {"very low scores", Size::small, uncapped},
                 {"lowest scores", Size::small, R"({"softcap": false, "sinks": false})"},
                 {"lowest scores", Size::small,
                  R"({"softcap": false, "causal": true, "sinks": false})"},
                 {"very low scores", Size::small, R"({"softcap": false, "sinks": true})"},
                 {"one query", Size::very_large, "{}", kGraded},
                 {"one query", Size::medium, R"({"causal": true})", kGraded},
                 {"one query", Size::small, R"({"causal": true, "align": "top_left"})", kGraded},
                 {"awkward heads", Size::tiny, "{}", kGraded},
                 {"awkward heads", Size::small, "{}", kGraded, Size::small},
                 {"very high scores", Size::small, uncapped},
                 {"loud hidden key", Size::medium, R"({"causal": true, "softcap": false})"},
                 {"dominant key", Size::very_large, uncapped},
                 {"rising scores", Size::large},
                 {"offset values", Size::large},
                 {"flat scores", Size::huge, all_keys},
                 {"last keys", Size::huge, all_keys},
                 {"constants", Size::very_large},
                 {"long square", Size::very_large, causal_square}},
      .preferred_by_property = {{"state-carry", R"({"kv_len": false})"},
                                {"determinism", long_rows},
                                {"batch-invariance", long_rows},
                                {"strides", R"({"Dv differs": false})"},
                                {"hidden-keys", R"({"mask": true})"},
                                {"unused-nan", R"({"kv_len": true, "cu_seqlens": false})"},
                                {"hidden-nan", R"({"kv_len": true})"},
                                {"hidden-bits", R"({"causal": true})"},
                                {"scale-sign", R"({"causal": true, "lengths differ": false})"}},
      .largest_with_gradients = Size::very_large,
      // Equal values leave the scores no gradient, and at 2.5e5 an lse in f32 gives no weights.
      .forward_probes = {"flat scores", "constants", "lowest scores"},
      .backward_probes = {{"sums over keys", Size::huge, plain, kGraded, Size::huge},
                          {"sums over queries", Size::huge, plain, kGraded, Size::huge}},
      .real_shapes = softmax_real_shapes(),
      .real_shapes_with_gradients = softmax_real_shapes_with_gradients(),
      .shapes_within = softmax_shapes_within,
      .edges = edges,
      .probes_by_dim = {{"Lk",
                         {{"last keys", Size::huge, every_key},
                          {"peaked scores", Size::huge, every_key, kGraded},
                          {"edge readout", Size::huge, R"({"more queries than keys": false})"}}},
                        {"Lq",
                         {{"random", Size::very_large, tall, kGraded},
                          {"causal readout", Size::very_large, tall}}},
                        {"N", {{"packed", Size::large, R"({"cu_seqlens": true})", kGraded}}}},
      .checks = {{"state-carry", softmax_state_carry}},
      .conceal_unused = unused_softmax_keys,
      .idle_features = idle_windows,
      .conventions = softmax_conventions,
      .hidden_by = softmax_hidden_by};
}

}  // namespace attncheck::suites
