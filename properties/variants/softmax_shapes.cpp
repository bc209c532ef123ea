// The shapes at which softmax attention is deployed. One case cannot be large in every way, so each
// takes one model's heads, or a pair of features that are otherwise met only apart.
#include <algorithm>

#include "properties/variants/probes.h"
#include "properties/variants/softmax_probes.h"
#include "properties/variants/softmax_specialties.h"

namespace attncheck::suites {
namespace {

// A case without Lq is square.
Extras shapes_of_models() {
  using namespace prefer;
  const Probe windows = long_window_readout();
  return {
      {kDecode, {Hq(32), Hkv(8), D(128), Lq(1), Lk(8192), kv_len(false)}},  // Llama 3 8B
      {kPrefill, {Hq(32), Hkv(8), D(128), Lk(260), causal(true)}},
      {kMixed, {cu_seqlens(true), Hq(32), Hkv(8), D(128), N(8), Lq(70), Lk(2100), decodes(true)}},
      {windows, {window_left(1023), Hq(1), Hkv(1), D(8), Dv(32), Lk(1300), causal(true)}},
      {kBatches, {B(64), Hq(8), Hkv(2), D(64), Lq(1), Lk(520), kv_len(true)}},
      {kManyAndLong, {Hq(16), Hkv(16), D(16), Lk(1030), causal(true)}},
      {kWideAndLong, {Hq(2), Hkv(1), D(128), Lk(1030), causal(true)}},
      {kDecode, {Hq(128), Hkv(1), D(576), Dv(512), Lq(1), Lk(520), scale(0.13523)}},  // DeepSeek-V3
      {kDecode, {Hq(128), Hkv(1), D(32), Lq(1), Lk(2100)}},
      {kDecode, {B(2), Hq(71), Hkv(1), D(64), Lq(1), Lk(2048)}},                 // Falcon-7B
      {kDecode, {B(3), Hq(28), Hkv(4), D(128), Lq(1), Lk(1500), kv_len(true)}},  // Qwen2.5-7B
      {kDecode, {B(2), Hq(64), Hkv(8), D(128), Lq(1), Lk(1030)}},                // Llama 3 70B
      {kDecode, {Hq(64), Hkv(4), D(128), Lq(2), Lk(4100)}},                      // Qwen3-235B
      {kDecode, {Hq(16), Hkv(8), D(256), Lq(1), Lk(1030), softcap(50)}},         // Gemma 2 9B
      {kDecode,
       {Hq(32), Hkv(16), D(128), Lq(4), Lk(1100), window_left(1023), scale(0.07715)}},  // Gemma 3
      {kDecode,
       {B(4), Hq(64), Hkv(8), D(64), Lq(1), Lk(1030), window_left(127), sinks(true)}},  // gpt-oss
      {kDecode, {Hq(32), Hkv(32), D(96), Lq(1), Lk(600)}},                              // Phi-3
      {kDecode, {Hq(16), Hkv(2), D(256), Lq(1), Lk(8200)}},  // Qwen3-Next
      {kDecode,
       {B(2), Hq(16), Hkv(1), D(576), Dv(512), Lq(2), Lk(2100), kv_len(true)}},  // an eighth of V3
      {kDecode, {Hq(4), Hkv(4), D(16), Lq(1), Lk(131072), kv_len(false)}},
      {kDecode, {Hq(2), Hkv(1), D(8), Lq(2), Lk(262144), kv_len(false)}},
      {kPrefill, {Hq(32), Hkv(8), D(128), Lq(17), Lk(4100)}},  // one chunk of a prompt
      {kPrefill, {Hq(128), Hkv(128), D(192), Dv(128), Lk(66), causal(true)}},      // DeepSeek-V3
      {kPrefill, {Hq(71), Hkv(1), D(64), Lk(130), causal(true)}},                  // Falcon-7B
      {kPrefill, {Hq(6), Hkv(6), D(64), Lq(130), Lk(1500), causal(false)}},        // Whisper tiny
      {kPrefill, {B(2), Hq(20), Hkv(20), D(64), Lq(9), Lk(1500), causal(false)}},  // Whisper large
      {kPrefill, {Hq(24), Hkv(24), D(128), Lk(130), causal(false)}},               // FLUX.1
      {kPrefill, {Hq(40), Hkv(40), D(128), Lq(33), Lk(512), causal(false)}},       // Wan2.1
      {kPrefill, {mask(true), B(2), Hq(12), Hkv(12), D(64), Lq(33), Lk(1030)}},
      {kPrefill, {bias(true), B(2), Hq(8), Hkv(8), D(64), Lq(70), Lk(520), scale(1)}},  // T5
      {kPrefill, {alibi_slopes(true), Hq(12), Hkv(12), D(16), Lk(520), causal(true)}},
      {kManyAndLong, {B(2), Hq(8), Hkv(4), D(8), Lk(1030), causal(false)}},
      {kManyAndLong, {B(2), Hq(4), Hkv(2), D(8), Lq(8200), Lk(70), more_queries_than_keys(true)}},
      {kManyAndLong, {Hq(4), Hkv(4), D(8), Lk(2100), causal(true)}},
      {kManyAndLong, {B(2), Hq(8), Hkv(4), D(16), Lq(3), Lk(33000)}},
      {kWideAndLong, {Hq(1), Hkv(1), D(256), Lk(1030), causal(true)}},
      {kWideAndLong, {Hq(1), Hkv(1), D(64), Lk(2100), causal(true)}},
      {kWideAndLong, {Hq(2), Hkv(1), D(576), Dv(512), Lk(260), causal(true)}},
      {kWideAndLong, {Hq(4), Hkv(1), D(128), Lq(2), Lk(33000)}},
      {kWideAndLong, {Hq(1), Hkv(1), D(64), Lq(33000), Lk(33), more_queries_than_keys(true)}},
      {kBatches, {B(260), Hq(4), Hkv(4), D(32), Lq(1), Lk(70)}},
      {kBatches, {B(17), Hq(4), Hkv(2), D(64), Lk(130)}},
      {kBatches, {B(33), Hq(2), Hkv(1), D(16), Lq(1), Lk(4100), kv_len(true)}},
      {kMixed, {cu_seqlens(true), Hq(8), Hkv(2), D(64), N(65), Lq(260), Lk(4100), decodes(true)}},
      {kMixed, {cu_seqlens(true), Hq(2), Hkv(1), D(16), N(3), Lk(3000), causal(true)}},
      {kMixed, {cu_seqlens(true), Hq(4), Hkv(4), D(16), N(130), Lk(1100)}},
      {kMixed, {cu_seqlens(true), Hq(4), Hkv(2), D(16), N(4), Lq(130), Lk(33000), decodes(true)}},
      {windows, {window_left(512), Hq(2), Hkv(1), D(8), Dv(32), Lk(700), causal(true)}},
      {windows,
       {window_left(4095), Hq(1), Hkv(1), D(4), Dv(16), Lk(4200), causal(true)}},  // Mistral
      {windows, {window_left(2047), Hq(4), Hkv(4), D(64), Lq(3), Lk(8200)}},
      {windows,
       {window_right(1024), Hq(1), Hkv(1), D(8), Dv(32), Lq(300), Lk(1500), causal(false)}},
      {kDecode, {B(2), Hq(16), Hkv(4), D(64), Lq(1), Lk(4100)}, "determinism"},
      {kBatches, {B(9), Hq(8), Hkv(2), D(64), Lq(1), Lk(2100)}, "batch-invariance"},
      {kPrefill, {B(2), Hq(32), Hkv(8), D(128), Lq(9), Lk(130)}, "strides"},
  };
}

// A server takes another path for each of these, and each path has to apply every option. Narrow
// heads keep them cheap.
Extras options_on_long_rows() {
  using namespace prefer;
  const Preferences grouped = {Hq(4), Hkv(2), D(8)};
  const Preferences split_decode = grouped.with({B(2), Lq(1), Lk(8200)});
  const Preferences chunk = grouped.with({B(1), Lq(9), Lk(4100)});
  const Preferences mixed = grouped.with({N(4), Lq(9), Lk(17000), decodes(true)});
  const Probe windows = long_window_readout();
  Extras extras = {
      {kDecode, split_decode.with({kv_len(false), loud_ends(true)})},
      {kDecode, split_decode.with({B(3), Hq(2), Hkv(1), D(4), Lk(33000), loud_ends(true)})}};
  // What a kernel lacks stands first.
  const auto add = [&](const Probe& probe, const Preferences& option, const Preferences& path) {
    const Preferences values = probe.readout ? Preferences() : Preferences{loud_ends(true)};
    extras.push_back({probe, option.with(path).with(values)});
  };
  for (const Preferences& path : {split_decode, chunk, mixed.with({cu_seqlens(true)})}) {
    add(windows, {window_left(1023), causal(true), Dv(32)}, path);
    add(kDecode, {softcap(5)}, path);
    add(kDecode, {sinks(true)}, path);
    add(kDecode, {alibi_slopes(true)}, path);
  }
  add(windows, {window_left(4095), causal(true), Dv(32), kv_len(true)}, split_decode);
  add(kDecode, {mask(true)}, split_decode);
  add(kDecode, {bias(true)}, split_decode);
  // Lengths and offsets past 16 bits.
  const Preferences longest = {Hq(2), Hkv(1), D(4), Lk(70000), loud_ends(true)};
  add(kDecode, {kv_len(true), B(2), Lq(1)}, longest);
  add(kMixed, {cu_seqlens(true), N(2), Lq(3), decodes(true)}, longest.with({Lk(140000)}));
  return extras;
}

}  // namespace

Extras softmax_real_shapes() {
  Extras extras = shapes_of_models();
  std::ranges::copy(options_on_long_rows(), std::back_inserter(extras));
  return extras;
}

Extras softmax_real_shapes_with_gradients() {
  using namespace prefer;
  const Probe windows = long_window_readout();
  return {
      {kPrefill, {Hq(32), Hkv(8), D(128), Lk(70), causal(true)}},
      {kManyAndLong, {Hq(8), Hkv(8), D(8), Lk(520), causal(true)}},
      {kWideAndLong, {Hq(1), Hkv(1), D(128), Lk(520), causal(true)}},
      {kBatches, {B(17), Hq(4), Hkv(2), D(32), Lk(70)}},
      {kMixed, {cu_seqlens(true), Hq(4), Hkv(2), D(16), N(9), Lk(1100)}},
      {kPrefill, {Hq(71), Hkv(1), D(64), Lk(33), causal(true)}},
      {kPrefill, {Hq(128), Hkv(128), D(192), Dv(128), Lk(9)}},
      {kPrefill, {Hq(16), Hkv(2), D(256), Lk(33)}},
      {kWideAndLong, {Hq(2), Hkv(1), D(576), Dv(512), Lk(70)}},
      {kManyAndLong, {B(2), Hq(8), Hkv(4), D(16), Lq(9), Lk(4100)}},
      {windows, {window_left(1023), Hq(1), Hkv(1), D(8), Dv(16), Lk(1100), causal(true)}},
  };
}

Extras softmax_shapes_within(const Limits& limits) {
  using namespace prefer;
  const auto menu = limits.menus.find("window_left");
  const std::string fixed =
      limits.params.has("window_left") ? limits.params.text("window_left") : "";
  const auto window = parse_count(menu == limits.menus.end() ? fixed : menu->second.back());
  Extras extras = shapes_across_chunks(limits);
  if (!window) {
    return extras;
  }
  const Probe windows = long_window_readout();
  // Past the window by more than a tile.
  const Preferences past = {window_left(*window), Lk(*window + 130), causal(true)};
  extras.insert(extras.begin(), {{windows, past.with({Lq(17)})},
                                 {kDecode, past.with({Lq(1)})},
                                 {windows, past.with({Hq(1), Hkv(1), D(4), Dv(16)})}});
  return extras;
}

Names idle_windows(const Problem& problem) {
  const int64_t longest = std::max(problem.dim("Lq"), problem.dim("Lk"));
  Names idle;
  if (problem.params.is_set("window_left") &&
      query_position(problem, 0, problem.dim("Lq") - 1) <= problem.params.integer("window_left")) {
    idle.emplace_back("window_left");
  }
  if (problem.params.is_set("window_right") &&
      longest <= problem.params.integer("window_right") + 1) {
    idle.emplace_back("window_right");
  }
  if (problem.params.is_set("attention_chunk") &&
      longest <= problem.params.integer("attention_chunk")) {
    idle.emplace_back("attention_chunk");
  }
  return idle;
}

}  // namespace attncheck::suites
