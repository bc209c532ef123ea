// Most of these hold only 0 and powers of two, which every grid keeps as they are, and give weights
// of 1 to the keys that have a value. Quantizing then costs nothing, and the budgets know it.
#include "properties/variants/softmax_quantizers.h"

#include <algorithm>
#include <cmath>

#include "properties/variants/probes.h"
#include "properties/variants/softmax_probes.h"

namespace attncheck::suites {
namespace {

// Which of kStripeCases cases this is. Between them they give every key a value.
constexpr Decision<int64_t> kStripeCase{"stripe case"};
constexpr int64_t kStripeCases = 4;

// One key more or less is then an eighth of a channel. Hopper's accumulator may lose 2% over 4,096
// keys, roundings to bf16 2%, and normalized weights 6%.
constexpr int64_t kKeysPerChannel = 8;

// 1, 1/2, 1/4 or 1/8, so that a scale which is taken from another head or block shows.
double gain_at(uint64_t seed, const Element& e, int64_t place) {
  return std::ldexp(1, -static_cast<int>(mix(mix(mix(seed, e[0]), e[1]), place) % 4));
}

// By head and by channel, with either sign.
Fill value_gains(const Draft& draft) {
  return [seed = draft.seed_for("value gains")](const Element& e) {
    return gain_at(seed, e, -1) * gain_at(seed, e, e[-1]) * (e[-1] % 3 == 2 ? -1 : 1);
  };
}

void add_equal_scores(Draft& draft, const SoftmaxSizes& n) {
  draft.add("q", {n.b, n.hq, n.lq, n.d}, constant(0));
  draft.add("k", {n.b, n.hkv, n.lk, n.d}, gaussian());
}

// Runs of Dv keys are dealt to the heads in turn, and a head has one-hot values in its own runs.
Fill striped_values(Draft& draft, const SoftmaxSizes& n) {
  const int64_t stripes = (n.lk + n.dv * kKeysPerChannel - 1) / (n.dv * kKeysPerChannel);
  const int64_t first = draft.below(std::string(kStripeCase.name), kStripeCases) * n.b * n.hkv;
  return [=, gains = value_gains(draft)](const Element& e) {
    const int64_t stripe = (first + e[0] * n.hkv + e[1]) % stripes;
    return e[-2] % n.dv == e[-1] && e[-2] / n.dv % stripes == stripe ? gains(e) : 0;
  };
}

// Causality hides the first key from no query, and a window the last from no decoder.
bool is_top_key(const Element& e, const SoftmaxSizes& n) {
  return e[-2] == ((e[0] + e[1]) % 2 == 0 ? 0 : n.lk - 1);
}

// The top key scores between 2/3 of `gap` and the whole of it, and all others 0.
void add_scores_below_one_key(Draft& draft, const SoftmaxSizes& n, double gap) {
  const double product = gap / std::abs(scale_of(draft, n));
  const int exponent = std::ilogb(product);
  const bool adds_half = n.d > 1 && product >= std::ldexp(1.5, exponent);
  const uint64_t seed = draft.seed_for("score gains");
  const auto query_size = [=](int64_t b, int64_t key_head) {
    return std::ldexp(1, exponent / 2 - static_cast<int>(mix(mix(seed, b), key_head) % 3));
  };
  draft.add("q", {n.b, n.hq, n.lq, n.d}, [=](const Element& e) {
    const double share = e[-1] == 0 ? 1 : e[-1] == n.d - 1 && adds_half ? 0.5 : 0;
    return share * query_size(e[0], e[1] / (n.hq / n.hkv));
  });
  const double sign = scale_of(draft, n) < 0 ? -1 : 1;
  draft.add("k", {n.b, n.hkv, n.lk, n.d}, [=](const Element& e) {
    return is_top_key(e, n) ? std::ldexp(sign, exponent) / query_size(e[0], e[1]) : 0;
  });
}

// The others then hold most of the weight, so the top key's follows the gap, and a scale that is 2%
// off moves it by five times as much.
void add_outweighed_top_key(Draft& draft, const SoftmaxSizes& n) {
  add_scores_below_one_key(draft, n, std::max(std::log(static_cast<double>(n.lk + 1)) - 1.25, 1.0));
}

Fill values_of_the_top_key(Draft& draft, const SoftmaxSizes& n) {
  return
      [=, gains = value_gains(draft)](const Element& e) { return is_top_key(e, n) ? gains(e) : 0; };
}

// Such weights are normal numbers of e4m3 after a pre-scale of 256, and 0 without any.
void add_faint_keys(Draft& draft, const SoftmaxSizes& n) {
  add_scores_below_one_key(draft, n, 9.5);
}

Fill values_of_faint_keys(Draft& draft, const SoftmaxSizes& n) {
  return [=, stripes = striped_values(draft, n)](const Element& e) {
    return is_top_key(e, n) ? 0 : stripes(e);
  };
}

// A key's first channels are the binary digits of its score, which is below 1 or 2. So only the
// weights are rounded, and they lie anywhere between two codes.
void add_binary_scores(Draft& draft, const SoftmaxSizes& n) {
  constexpr int kDigits = 6;
  const int exponent = std::ilogb(1 / scale_of(draft, n));
  draft.add("q", {n.b, n.hq, n.lq, n.d}, [=](const Element& e) {
    return e[-1] < kDigits ? std::ldexp(1, -static_cast<int>(e[-1])) : 0;
  });
  draft.add("k", {n.b, n.hkv, n.lk, n.d},
            [=](const Element& e) { return e.below(2) == 0 ? 0 : std::ldexp(1, exponent); });
}

// A loud channel that no query reads makes a step of int8 worth a quarter in the scores, so that
// the way in which one element is rounded shows.
void add_coarse_scores(Draft& draft, const SoftmaxSizes& n) {
  draft.add("q", {n.b, n.hq, n.lq, n.d}, [](const Element& e) { return e[-1] == 0 ? 1 : 0; });
  draft.add("k", {n.b, n.hkv, n.lk, n.d}, [scale = scale_of(draft, n)](const Element& e) {
    return (e[-1] != 1 ? e.normal() : e[-2] % 2 == 0 ? 32 : -32) / scale;
  });
}

Fill one_value_for_each_channel(Draft& draft, const SoftmaxSizes& /*n*/) {
  return value_gains(draft);
}

// Gaussian, with sizes that differ from head to head and from one block of 64 rows to the next.
Fill uneven(const Draft& draft, const char* name, double deviation) {
  return [=, seed = draft.seed_for(name)](const Element& e) {
    return deviation * std::sqrt(gain_at(seed, e, -1) * gain_at(seed, e, e[-2] / 64)) * e.normal();
  };
}

void add_uneven_scores(Draft& draft, const SoftmaxSizes& n) {
  const double unit = 1 / (scale_of(draft, n) * std::sqrt(static_cast<double>(n.d)));
  draft.add("q", {n.b, n.hq, n.lq, n.d}, uneven(draft, "query gains", 2 * unit));
  draft.add("k", {n.b, n.hkv, n.lk, n.d}, uneven(draft, "key gains", 2));
}

Fill uneven_values(Draft& draft, const SoftmaxSizes& /*n*/) {
  return uneven(draft, "value gains", 1);
}

// As in real models, each channel of k has a mean that is far larger than its spread.
void add_offset_keys(Draft& draft, const SoftmaxSizes& n) {
  const double unit = 1 / (scale_of(draft, n) * std::sqrt(static_cast<double>(n.d)));
  draft.add("q", {n.b, n.hq, n.lq, n.d}, gaussian(unit));
  draft.add("k", {n.b, n.hkv, n.lk, n.d}, [seed = draft.seed_for("key means")](const Element& e) {
    return 32 * gain_at(seed, e, e[-1]) * (e[-1] % 2 == 0 ? 1 : -1) + e.normal();
  });
}

Probe probe_of(const char* name, const SoftmaxFills& fills, bool graded = false) {
  return {.name = name, .graded = graded, .fills = fills};
}

}  // namespace

Extras softmax_shapes_for_quantizers() {
  using namespace prefer;
  const Probe stripes =
      probe_of("exact stripes", {.scores = add_equal_scores, .values = striped_values});
  const Probe top_key = probe_of(
      "exact top key", {.scores = add_outweighed_top_key, .values = values_of_the_top_key});
  const Probe faint =
      probe_of("exact faint keys", {.scores = add_faint_keys, .values = values_of_faint_keys});
  const Probe long_sums = probe_of(
      "exact long sums", {.scores = add_equal_scores, .values = one_value_for_each_channel});
  const Probe binary =
      probe_of("exact binary scores", {.scores = add_binary_scores, .values = striped_values});
  const Probe coarse =
      probe_of("coarse steps", {.scores = add_coarse_scores, .values = striped_values});
  const Probe blocks =
      probe_of("uneven blocks", {.scores = add_uneven_scores, .values = uneven_values}, true);
  const Probe offsets = probe_of("offset keys", {.scores = add_offset_keys}, true);

  const Preferences plain = {B(2), Hq(2), Hkv(2), kv_len(false), softcap(false), sinks(false)};
  const Preferences decode = plain.with({Lq(1)});
  const Preferences shape = {B(2), Hq(4), Hkv(2), D(64), Lq(70), Lk(260)};
  const Preferences prefill = plain.with(shape);
  Extras extras = {{stripes, decode.with({Hq(4), D(32), Lk(16)})},
                   {blocks, prefill},
                   {top_key, decode.with({D(8), Lk(4096)})},
                   {faint, decode.with({D(32), Lk(260)})},
                   {binary, decode.with({D(64), Lk(64)})},
                   {coarse, decode.with({D(64), Lk(64)})},
                   {offsets, prefill},
                   {blocks, Preferences{softcap(1.5)}.with(shape)}};
  // Four heads of 64 channels have room for half of 4,096 keys.
  for (int64_t index = 0; index < kStripeCases; ++index) {
    const int64_t keys = index < 2 ? 4096 : 4100;
    extras.push_back({stripes, decode.with({D(16), Dv(64), Lk(keys), kStripeCase(index)})});
  }
  extras.push_back({long_sums, decode.with({B(1), Hq(1), Hkv(1), D(8), Lk(33000)})});
  extras.push_back({top_key, decode.with({B(1), D(4), Lk(33000)})});
  extras.push_back({top_key, decode.with({Lq(17), D(32), Lk(1030)})});
  return extras;
}

}  // namespace attncheck::suites
