#include <algorithm>
#include <cmath>

#include "properties/checks/state_carry.h"
#include "properties/variants/packing.h"
#include "properties/variants/parts.h"
#include "properties/variants/softmax_diagnosis.h"

namespace attncheck::suites {
namespace {

// Query-key pairs in a case, at head size 16: a few milliseconds, and for the one probe that makes
// both lengths long, a few tenths of a second.
constexpr double kPairs = 1.25e6;
constexpr double kPairsWhenSquare = 18e6;

struct Sizes {
  int64_t b;
  int64_t hq;
  int64_t hkv;
  int64_t d;
  int64_t dv;
  int64_t lq = 0;
  int64_t lk = 0;
};

// These probes look at the edges of long rows, with equal weights and tilted values.
bool is_tilted(const Draft& draft) {
  return draft.is("edge readout") || draft.is("long window readout") || draft.is("long square");
}

// A gradient that is summed in 16 bits stands out only after hundreds of tiles, and over enough
// rows for the grade.
Sizes draw_long_sums(Draft& draft, bool packed) {
  constexpr double kLongest = 33'000;  // just past 32,768
  Sizes n{draw_batch(draft, packed), 0, draft.dim("Hkv", {1})};
  n.hq = draft.dim("Hq", {n.hkv}, [&](int64_t heads) { return heads % n.hkv == 0; });
  n.d = draft.dim("D", {8});
  n.dv = draft.same_length("Dv", n.d);
  const bool tall = draft.is("sums over queries");
  const int64_t few = (tall ? n.lk : n.lq) = draft.dim(tall ? "Lk" : "Lq", {32});
  // --dim may ask for more than 32 rows of 8 channels. Past 16 times that, the sums get shorter.
  const double room = 32.0 * 8 / static_cast<double>(std::max<int64_t>(1, n.b * n.hq * few * n.d));
  (tall ? n.lq : n.lk) =
      draft.length(tall ? "Lq" : "Lk", Size::huge, kLongest * std::min(1.0, 16 * room));
  return n;
}

Sizes draw_sizes(Draft& draft, bool packed) {
  if (draft.probe().starts_with("sums over") && byte_size(draft.dtype()) == 2) {
    return draw_long_sums(draft, packed);
  }
  const bool is_long = draft.size() >= Size::large;
  const bool readout = draft.probe().ends_with("readout");
  Sizes n{draw_batch(draft, packed)};
  n.hkv = draft.dim("Hkv", is_long ? Shape{1} : Shape{1, 1, 2, 2, 3});
  n.hq =
      draft.dim("Hq", is_long ? Shape{n.hkv} : Shape{n.hkv, n.hkv, 2 * n.hkv, 2 * n.hkv, 3 * n.hkv},
                [&](int64_t heads) { return heads % n.hkv == 0; });
  const Shape sizes = draft.is("awkward heads") ? awkward_head_sizes() : head_sizes(draft.size());
  n.d = draft.dim("D", readout && is_long ? Shape{4, 8} : sizes);
  // A wide one-hot v leaves fewer keys to each channel.
  const Shape value_sizes = readout && draft.size() > Size::tiny ? Shape{24, 32} : sizes;
  n.dv = draft.chance("Dv differs", readout ? 1 : 0.35) ? draft.dim("Dv", value_sizes)
                                                        : draft.same_length("Dv", n.d);

  const double width = std::max(1.0, static_cast<double>(n.d + n.dv) / 40);
  const double heads = static_cast<double>(std::max<int64_t>(1, n.b * n.hq));
  // Faults at the edges need rows of 512 keys, also where there are gradients.
  const double effort = draft.effort() * (draft.has_gradients() && is_tilted(draft) ? 3 : 1);
  const double pairs =
      (draft.is("long square") ? kPairsWhenSquare * draft.effort() : kPairs * effort) / width /
      heads;
  if (draft.is("one query")) {
    n.lq = draft.dim("Lq", {1});
    n.lk = draft.length("Lk", draft.size(), pairs);
    return n;
  }
  if (!draft.chance("lengths differ", draft.size() >= Size::very_large ? 1 : 0.55)) {
    n.lk = draft.length("Lk", draft.size(), std::sqrt(pairs));
    n.lq = draft.same_length("Lq", n.lk);
    return n;
  }
  const bool tall = draft.chance("more queries than keys", draft.size() == Size::huge ? 0 : 0.25);
  int64_t& longer = tall ? n.lq : n.lk;
  longer = draft.length(tall ? "Lq" : "Lk", draft.size(), pairs);
  const Size other = draft.chance("few on the short side", 0.35) ? Size::tiny : draft.size();
  (tall ? n.lk : n.lq) =
      draft.length(tall ? "Lk" : "Lq", other, pairs / static_cast<double>(longer + 1));
  return n;
}

Names windows_for(const Draft& draft) {
  if (draft.is("long window readout")) {
    return {"null", "128", "255", "256", "300", "300", "448"};
  }
  return draft.size() <= Size::small ? Names{"null", "0", "1", "2", "4", "16", "31"}
                                     : Names{"null", "0", "4", "63", "64", "128", "300"};
}

void choose_softmax_params(Draft& draft) {
  draft.flag("causal", 0.45);
  const Names windows = windows_for(draft);
  draft.choose("window_left", windows, 0.25);
  draft.choose("window_right", windows, 0.15);
  if (draft.accepts("align") || draft.is_fixed("align")) {
    draft.choose("align", {"top_left", "bottom_right"}, 0.55);
  }
  draft.choose("scale", {"null", "0.125", "0.3", "0.05"}, 0.35);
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
  }
  const bool no_query =
      draft.is("flat scores") || draft.probe().starts_with("exact") || is_tilted(draft);
  const bool constants = draft.is("constants");
  draft.add("q", {n.b, n.hq, n.lq, n.d},
            constants ? constant(0.3) : gaussian(no_query ? 0 : spread / (scale * root_d)));
  draft.add("k", {n.b, n.hkv, n.lk, n.d}, constants ? constant(0.7) : gaussian());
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
  return gaussian();
}

void add_sequences(Draft& draft, const Sizes& n) {
  if (n.lq != n.lk || draft.uses("cu_seqlens_k", 0.6)) {
    add_offsets(draft, {{"cu_seqlens", {"Lq"}, n.lq}, {"cu_seqlens_k", {"Lk"}, n.lk}});
  } else {
    add_offsets(draft, {{"cu_seqlens", {"Lq", "Lk"}, n.lq}});
  }
}

void add_key_limits(Draft& draft, const Sizes& n) {
  const Shape scores = {n.b, n.hq, n.lq, n.lk};
  const double rarity = draft.is("long square") ? 0 : 1;
  if (draft.uses("mask", 0.25 * rarity)) {
    add_mask(draft, scores);
  }
  if (draft.uses("bias", 0.2 * rarity)) {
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
  if (draft.uses("sinks", 0.2)) {
    // A sink far above every score would leave no gradient.
    const bool low = draft.has_gradients() && draft.is("very low scores");
    draft.add_wide("sinks", {n.hq}, gaussian(2, low ? -128 : 1));
  }
  if (draft.uses("alibi_slopes", 0.2)) {
    // Gentle enough that the farthest keys still count.
    const double steepest = 8 / static_cast<double>(std::max<int64_t>({n.lq, n.lk, 16}));
    draft.add_wide("alibi_slopes", {n.hq},
                   [=](const Element& e) { return steepest * (0.1 + e.uniform()); });
  }
}

void draw_softmax(Draft& draft) {
  choose_softmax_params(draft);
  const bool packed = draw_packing(draft);
  const Sizes n = draw_sizes(draft, packed);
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
                                {"hidden-nan", R"({"kv_len": true})"},
                                {"hidden-bits", R"({"causal": true})"}},
      .largest_with_gradients = Size::very_large,
      // Equal values leave the scores no gradient, and at 2.5e5 an lse in f32 gives no weights.
      .forward_probes = {"flat scores", "constants", "lowest scores"},
      .backward_probes = {{"sums over keys", Size::huge, plain, kGraded, Size::huge},
                          {"sums over queries", Size::huge, plain, kGraded, Size::huge}},
      .sequence = "Lk",
      .key_dims = {"Lk"},
      .values = {"v"},
      .independent_dims = {"B", "Hq", "Hkv"},
      .checks = {{"state-carry", softmax_state_carry}},
      .conventions = softmax_conventions,
      .hidden_by = softmax_hidden_by};
}

}  // namespace attncheck::suites
