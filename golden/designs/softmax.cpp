#include <cmath>

#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

void draw_softmax(Sketch& sketch) {
  sketch.settle("B", 1);
  const int64_t key_heads = sketch.settle("Hkv", 1);
  sketch.settle("Hq", key_heads, [&](int64_t heads) { return heads % key_heads == 0; });
  sketch.settle("Lq", sketch.settle("Lk", 7));
  settle_widths(sketch);
  sketch.add("q", {"B", "Hq", "Lq", "D"});
  sketch.add("k", {"B", "Hkv", "Lk", "D"});
  sketch.add("v", {"B", "Hkv", "Lk", "Dv"});
  sketch.add_optional("mask", {"B", "Hq", "Lq", "Lk"}, TensorRole::mask);
  sketch.add_optional("bias", {"B", "Hq", "Lq", "Lk"});
  sketch.add_optional("kv_len", {"B"}, TensorRole::index);
  sketch.add_optional("sinks", {"Hq"}, TensorRole::wide);
  draw_sequences(sketch);
  sketch.add_optional("alibi_slopes", {"Hq"}, TensorRole::wide);
  draw_key_selection(sketch);
  draw_dropout_pattern(sketch);
}

// Under the default scale, a key's score is `score` for every query. The factor 16 in q keeps
// large scores inside f16.
std::vector<Choice> scores(const Pattern& score, const Pattern& values = normal()) {
  const auto query = [](const Place& at) { return at[-1] == 0 ? 16 * at.root_of_size(-1) : 0; };
  const auto key = [=](const Place& at) { return at[-1] == 0 ? score(at) / 16 : at.normal(); };
  return {{"q", query}, {"k", key}, {"v", values}};
}

// A sixteenth of the level apart, so that rounding a score cannot change which key wins.
Pattern far_apart(double level) {
  return [=](const Place& at) { return level * (1 + static_cast<double>(at[-2] * 3 % 7) / 16); };
}

std::vector<Choice> with(std::vector<Choice> choices, const Choice& more) {
  choices.push_back(more);
  return choices;
}

std::vector<Design> basic_designs() {
  const Choice readout = {"v", one_hot()};
  return {
      {"random", "any gross error", "B=2 Hkv=2 D=8"},
      {"one-key", "a single key, whose weight is exactly 1", "Lk=1"},
      {"one-channel", "a head size below the vector width", "D=1"},
      {"head-80", "a default scale from a padded head size", "D=80 Lk=5", {{"q", normal(2)}}},
      {"head-72", "channels past the last full vector left out", "D=72 Lk=5"},
      {"value-width", "D and Dv confused", "D=8 Dv=3 Lq=4"},
      {"grouped-heads", "the wrong key head for a query head", "Hq=4 Hkv=2 D=8 Lk=5"},
      {"one-key-head", "key heads that are not shared", "B=2 Hq=3 D=8 Lk=5"},
      {"scale", "a given scale ignored or slightly off", "scale=0.3", {{"q", normal(3)}, readout}},
      {"negative-scale", "a maximum taken before scaling", "scale=-0.25",
       scores([](const Place& at) { return 40.0 * static_cast<double>(at[-2]); })},
      {"huge-keys",
       "keys that pass through f16",
       "",
       {{"q", normal(0x1p-20)}, {"k", normal(0x1p20)}},
       {DType::f16}},
      {"zero-keys",
       "keys of zeros taken as padding",
       "",
       {{"k", except(normal(), 0, [](const Place& at) { return at[-2] % 3 == 0; })}}},
      {"tile-edge",
       "padding in the last tile taking weight",
       "Lq=3 Lk=65",
       {{"q", all(0)}, readout}},
      {"several-tiles", "errors in moving between tiles", "Lq=33 Lk=130 D=8"},
      {"lse-base-2", "lse in the wrong base", "lse_base=2"},
      {"everything",
       "options that are wrong only together",
       "B=2 Hq=4 Hkv=2 Lq=5 Lk=9 D=8 Dv=4 causal=true align=bottom_right window_left=5 softcap=5 "
       "scale=0.3",
       {{"mask", share(0.8)},
        {"bias", normal()},
        {"kv_len", cycle({9, 7})},
        {"sinks", normal()},
        {"alibi_slopes", uniform(0.1, 0.5)}}}};
}

std::vector<Design> geometry_designs() {
  const std::vector<Choice> readout = {{"v", one_hot()}};
  const Pattern last_keys =
      except(one_hot(), 0, [](const Place& at) { return at[-2] < at.size(-2) - 4; });
  const std::vector<Choice> flat = {{"q", all(0)}, {"v", one_hot()}};
  return {
      {"causal", "a future key seen, or the own key missed", "causal=true", readout},
      {"causal-tiles", "the diagonal at a tile's edge", "causal=true Lk=67", flat},
      {"causal-late-tiles", "a future key seen only past row 512",
       "causal=true window_left=2 Lk=578 D=4", flat},
      {"diagonal-at-256", "the diagonal at the edge of a late tile",
       "causal=true align=bottom_right window_left=3 Lq=5 Lk=259 D=4"},
      {"long-row-ends",
       "the last keys of a long causal row",
       "causal=true align=bottom_right Lq=3 Lk=1025 D=4",
       {{"q", all(0)}, {"v", last_keys}}},
      {"top-left", "the wrong causal corner", "causal=true align=top_left Lq=3", readout},
      {"bottom-right", "the wrong causal corner", "causal=true align=bottom_right Lq=3", readout},
      {"top-left-one-query", "causality dropped for a single query",
       "causal=true align=top_left Lq=1", readout},
      {"decode",
       "a single query that misses keys",
       "causal=true align=bottom_right Lq=1 Lk=300",
       {{"q", normal(2)}}},
      {"top-left-tall", "queries past the last key", "causal=true align=top_left Lq=9 Lk=4",
       readout},
      {"bottom-right-tall", "rows before the first key left unwritten",
       "causal=true align=bottom_right Lq=9 Lk=4", readout},
      {"left-window", "a window one key too wide or narrow", "causal=true window_left=4 Lk=9",
       readout},
      {"both-windows", "a right window one key too wide or narrow",
       "window_left=1 window_right=2 Lk=9", readout},
      {"zero-window", "a window of 0 taken as no limit", "window_left=0 window_right=0", readout},
      {"long-window", "a long window's first key, alone in its tile",
       "causal=true align=bottom_right window_left=300 Lq=2 Lk=428 D=32", flat},
      {"empty-splits", "NaN from merging splits with no visible key",
       "causal=true align=bottom_right window_left=3 Lq=2 Lk=400 D=4"},
      {"kv-len", "a length of the wrong batch item, or 0 taken as no limit", "B=3 Lq=3",
       with(readout, {"kv_len", cycle({7, 4, 0})})},
      {"kv-len-corner", "the corner measured from Lk", "causal=true align=bottom_right B=2 Lq=3",
       with(readout, {"kv_len", cycle({5, 7})})},
      {"no-keys", "a sequence of no keys", "Lq=3 Lk=0"}};
}

std::vector<Design> mask_designs() {
  const Choice readout = {"v", one_hot()};
  const Pattern empty_rows = except(share(0.6), 0, [](const Place& at) { return at[-2] % 2 == 1; });
  const Pattern late_keys = [](const Place& at) { return 4 * at[-1] >= 3 * at.size(-1) ? 1 : 0; };
  const Pattern hiding = except(normal(), -INFINITY, [](const Place& at) {
    return at[-2] == 1 || (at[-1] + at[-2]) % 3 == 0;
  });
  const Pattern future_at_lowest = [](const Place& at) { return at[-1] > at[-2] ? -65504 : 0; };
  // The most negative bf16.
  const Pattern first_row_at_lowest = [](const Place& at) { return at[-2] == 0 ? -0x1.fep127 : 0; };
  const Pattern nan_at_key_2 = except(normal(), NAN, [](const Place& at) { return at[-2] == 2; });
  const Pattern nan_from_key_2 = except(normal(), NAN, [](const Place& at) { return at[-2] >= 2; });
  const Pattern without_key_2 = [](const Place& at) { return at[-1] == 2 ? 0 : 1; };
  return {{"mask",
           "the mask of the wrong head or batch item",
           "B=2 Hkv=2 D=8",
           {readout, {"mask", share(0.6)}}},
          {"shared-mask",
           "a broadcast mask indexed as a full one",
           "B=2 Hkv=2 D=8",
           {readout, {"mask", share(0.6), {"Lq", "Lk"}}}},
          {"padding-mask",
           "a mask shared by heads and queries",
           "B=2 Hkv=2 D=8",
           {readout, {"mask", share(0.6), {"B", "1", "1", "Lk"}}}},
          {"left-padding",
           "NaN after a first tile with no visible key",
           "Lq=2 Lk=180 D=8",
           {{"mask", late_keys, {"Lk"}}}},
          {"empty-rows", "NaN or a mean where no key is visible", "", {{"mask", empty_rows}}},
          {"empty-rows-lse-inf",
           "the wrong lse for an empty row",
           "lse_empty=inf",
           {{"mask", empty_rows}}},
          {"bias",
           "the bias of the wrong head",
           "Hq=4 Hkv=2 Lk=5 D=8",
           {{"bias", normal(2), {"Hq", "Lq", "Lk"}}}},
          {"shared-bias",
           "a broadcast bias indexed as a full one",
           "B=2 Hkv=2 Lk=5 D=4",
           {{"bias", normal(2), {"Lq", "Lk"}}}},
          {"bias-hides", "-inf in the bias", "", {readout, {"bias", hiding}}},
          {"additive-mask",
           "an overflow from the most negative f16 in the bias",
           "",
           {readout, {"bias", future_at_lowest, {"Lq", "Lk"}}}},
          {"lowest-bias",
           "NaN from a row of padding whose bias is multiplied by log2(e)",
           "",
           {{"bias", first_row_at_lowest, {"Lq", "Lk"}}},
           {DType::f16}},
          {"alibi",
           "the wrong slope, or a signed distance",
           "Hq=4 Hkv=2 D=8",
           {{"alibi_slopes", cycle({0.5, 0.25, 0.125, 0.0625})}}},
          {"alibi-bottom-right",
           "distances from the wrong corner",
           "align=bottom_right Lq=3",
           {readout, {"alibi_slopes", all(0.5)}}},
          {"sinks",
           "a sink scaled, or missing from lse",
           "Hq=2 causal=true",
           {{"sinks", cycle({2, -1})}}},
          {"high-sink", "a sink left out of the maximum", "Hq=2", {{"sinks", cycle({100, 1})}}},
          {"sinks-in-splits",
           "a sink counted once for each split",
           "Lq=1 Lk=300 D=4",
           {{"v", normal(1, 2)}, {"sinks", all(6)}}},
          {"sinks-empty-rows",
           "the lse of a row that has only its sink",
           "",
           {{"mask", empty_rows}, {"sinks", all(1.5)}}},
          {"hidden-nan",
           "a hidden key or value multiplied by 0",
           "",
           {{"k", nan_at_key_2}, {"v", nan_at_key_2}, {"mask", without_key_2}},
           {},
           kHiddenNan},
          {"padding-nan",
           "padding past kv_len multiplied by 0",
           "Lq=3",
           {{"k", nan_from_key_2}, {"v", nan_from_key_2}, {"kv_len", all(2)}},
           {},
           kHiddenNan}};
}

std::vector<Design> score_designs() {
  const Choice readout = {"v", one_hot()};
  const Pattern last_is_loud = [](const Place& at) {
    return at[-2] == at.size(-2) - 1 ? 200 : at.normal();
  };
  // Each faint key has 4e-5 of the first one's weight.
  const Pattern first_dominates = [](const Place& at) { return at[-2] == 0 ? 10 : 0; };
  const Pattern faint_keys_count = [](const Place& at) { return at[-2] == 0 ? 0 : 100; };
  // 48 times the cap, and exp(2·48) overflows f32.
  const Pattern saturating = [](const Place& at) { return at[-2] % 2 == 0 ? 12 : -12; };
  const Pattern rising = [](const Place& at) { return static_cast<double>(at[-2]) / 1024; };
  const Pattern first_and_last = [](const Place& at) {
    return at[-1] == 0 ? 1 : (at[-2] >= at.size(-2) - 128 ? 64 : 0);
  };
  return {
      {"peaked", "scores rounded, or a scale slightly off", "Lk=12", {{"q", normal(6)}, readout}},
      {"exact-scores",
       "scores or weights held in too few bits",
       "Lk=16",
       {{"q", all(0)}, readout, {"bias", normal(3)}}},
      {"exact-high-scores",
       "scores rounded after the bias is added",
       "Lk=16",
       {{"q", normal(0.5)}, readout, {"bias", all(100)}}},
      {"high-scores", "no maximum subtracted, or a constant one", "", scores(far_apart(128))},
      {"low-scores", "a maximum that starts at 0", "", scores(far_apart(-128))},
      {"very-low-scores", "a finite start of the maximum", "", scores(far_apart(-2.5e5))},
      {"low-causal-scores", "a finite score for hidden keys", "causal=true",
       scores(far_apart(-2e4))},
      {"loud-hidden-key", "a maximum taken before masking", "causal=true", scores(last_is_loud)},
      {"dominant-key", "faint weights dropped", "Lq=1 Lk=200 D=4",
       scores(first_dominates, faint_keys_count)},
      {"rising-scores", "a rescaling skipped when the maximum moves a little", "Lq=1 Lk=260 D=4",
       scores(rising, all(1))},
      {"offset-values", "weights that do not sum to 1", "Lk=12", {{"v", normal(1, 100)}}},
      {"constants",
       "roundings that add up on equal inputs",
       "Lq=2 Lk=200 D=8",
       {{"q", all(0.3)}, {"k", all(0.7)}, {"v", all(1.1)}}},
      {"long-sum",
       "an output summed in 16 bits",
       "Lq=1 Lk=2048 D=2",
       {{"q", all(0)}, {"v", all(64)}}},
      {"long-context",
       "the last keys of a long context dropped",
       "Lq=1 Lk=32768 D=2",
       {{"q", all(0)}, {"v", first_and_last}}},
      {"softcap",
       "the cap applied after the mask",
       "softcap=1.5 causal=true",
       {{"q", normal(2)}, readout}},
      {"softcap-bias", "the cap applied after the bias", "softcap=1.5", {{"bias", normal(2)}}},
      {"large-softcap", "a large cap ignored", "softcap=50", scores(uniform(40, 50), one_hot())},
      {"saturated-softcap", "a tanh that overflows", "softcap=0.25",
       scores(saturating, one_hot())}};
}

std::vector<Design> packed_designs() {
  const Choice readout = {"v", one_hot()};
  return {{"packed",
           "keys seen across sequences, or a grid as long as the first one",
           "Lk=24 N=3",
           {{"cu_seqlens", cycle({0, 3, 3, 24})}, readout}},
          {"packed-causal",
           "positions counted from the start of the pack",
           "Lk=8 N=2 causal=true window_left=2",
           {{"cu_seqlens", cycle({0, 3, 8})}, readout}},
          {"packed-own-keys",
           "cu_seqlens_k ignored, or a sequence's corner taken from the totals",
           "Lk=9 N=4 causal=true align=bottom_right",
           {{"cu_seqlens", cycle({0, 1, 3, 7, 9})},
            {"cu_seqlens_k", cycle({0, 4, 4, 6, 9})},
            readout}}};
}

}  // namespace

Family softmax_family() {
  Family family{"softmax", "align=top_left", draw_softmax, basic_designs()};
  for (const auto& more : {geometry_designs(), mask_designs(), score_designs(), packed_designs()}) {
    family.designs.insert(family.designs.end(), more.begin(), more.end());
  }
  family.with_gradients = {{"random", "any gross error"},
                           {"one-key", "a gradient of q or k that should cancel to 0"},
                           {"value-width", "D and Dv confused"},
                           {"head-72", "channels left out of the sum of out times grad_out"},
                           {"grouped-heads", "grad.k and grad.v not summed over a group of heads"},
                           {"scale", "the scale left out of grad.q or grad.k"},
                           {"causal", "causality ignored"},
                           {"causal-tiles", "the diagonal at a tile's edge"},
                           {"diagonal-at-256", "the diagonal at the edge of a late tile"},
                           {"several-tiles", "errors in summing over tiles"},
                           {"bottom-right", "the wrong causal corner"},
                           {"bottom-right-tall", "NaN from rows before the first key"},
                           {"both-windows", "a window one key too wide or narrow"},
                           {"kv-len", "the gradients of padding left unwritten"},
                           {"mask", "the mask ignored"},
                           {"empty-rows", "NaN where no key is visible"},
                           {"bias", "grad.bias scaled, or of the wrong head"},
                           {"shared-bias", "a broadcast bias whose gradient is not summed"},
                           {"alibi", "weights recomputed without the slopes"},
                           {"sinks", "a sink missing from the recomputed weights"},
                           {"softcap", "the derivative of the cap left out"},
                           {"lse-base-2", "weights recomputed from lse in the wrong base"},
                           {"high-scores", "weights recomputed without their maximum"},
                           {"exact-high-scores", "weights recomputed from a rounded lse"},
                           {"padding-nan", "padding past kv_len multiplied by 0"},
                           {"packed-causal", "gradients that cross between sequences"},
                           {"everything", "options that are wrong only together"}};
  family.values = "v";
  family.has_huge_gradients = true;
  return with_weighting_designs(with_storage_designs(with_specialty_designs(family)));
}

}  // namespace attncheck::golden
