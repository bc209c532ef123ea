#include "properties/variants/softmax_weighting.h"

#include <algorithm>
#include <cmath>

#include "core/weighting.h"
#include "properties/variants/probes.h"
#include "properties/variants/softmax_probes.h"
#include "properties/variants/softmax_specialties.h"
#include "properties/variants/specialty_draws.h"

namespace attncheck::suites {
namespace prefer {

inline constexpr Decision<Preference::Value> weight{kWeight};
inline constexpr Decision<Preference::Value> dropout_p{kDropoutP};
inline constexpr Decision<bool> dropout_seed{kDropoutSeed};
inline constexpr Decision<bool> keep{kKeep};

}  // namespace prefer

namespace {

void choose_dropout_seed(Draft& draft) {
  if (draft.is_fixed(kDropoutSeed) || !draft.accepts(kDropoutSeed)) {
    return;
  }
  // 0 is often taken to mean no seed. The others fit a signed integer of 32 bits.
  const auto any = static_cast<int64_t>(draft.seed_for("value of the seed") >> 33);
  draft.set(kDropoutSeed, draft.chance("a large seed", 0.85) ? any : 0);
}

void choose_dropout(Draft& draft) {
  const bool needs_seed = contains(draft.limits().needed, kDropoutSeed);
  const bool hands_over = !needs_seed && draft.uses(kKeep, chance_of(draft, kKeep));
  const bool seeds = needs_seed || draft.chance(kDropoutSeed, chance_of(draft, kDropoutSeed));
  if (!hands_over && !seeds && !contains(draft.limits().needed, kDropoutP) &&
      !draft.is_fixed(kDropoutP)) {
    return;
  }
  // At a half, a repeat stands out soonest, but the share to keep passes for the share to drop.
  draft.choose(kDropoutP, {"0.25", "0.1", "0.1", "0.5", "0.5", "0.03", "0.8"}, 0.8);
  if (dropout_rate(draft.params()) > 0 && !hands_over) {
    choose_dropout_seed(draft);
  }
}

bool leaves_pattern_to_kernel(const Draft& draft) {
  const bool has_seed = draft.params().has(kDropoutSeed) || draft.is_fixed(kDropoutSeed);
  return dropout_rate(draft.params()) > 0 && !contains(draft.limits().needed, kKeep) &&
         (has_seed || !draft.accepts(kKeep));
}

}  // namespace

void choose_weighting(Draft& draft) {
  // A sink needs a sum to join.
  const bool has_sinks =
      contains(draft.limits().always, "sinks") || contains(draft.limits().needed, "lse_sinks");
  choose_if_in_play(draft, kWeight, {"softmax", "sigmoid"},
                    has_sinks ? 0 : chance_of(draft, kWeight));
  choose_dropout(draft);
}

void add_dropout_pattern(Draft& draft, const SoftmaxSizes& n) {
  const double rate = dropout_rate(draft.params());
  if (rate > 0 && !leaves_pattern_to_kernel(draft)) {
    draft.add(kKeep, {n.b, n.hq, n.lq, n.lk}, DType::boolean,
              [=](const Element& e) { return e.uniform() < rate ? 0 : 1; });
  }
}

double draw_score_shift(Draft& draft, const SoftmaxSizes& n) {
  const bool shifts = has_sigmoid_weights(draft.params()) && draft.chance("bias of -ln Lk", 0.5);
  return shifts ? -std::log(static_cast<double>(std::max<int64_t>(n.lk, 1))) : 0;
}

SoftmaxRoom room_under_weighting(const Draft& draft, const SoftmaxSizes& n, SoftmaxRoom room) {
  const bool has_dropout = dropout_rate(draft.params()) > 0;
  if (!has_dropout && !has_sigmoid_weights(draft.params())) {
    return room;
  }
  if (!has_dropout) {
    // The oracle takes sigmoids one at a time, at about five times the cost of its exponentials.
    room.pairs /= 5;
    return room;
  }
  const auto heads = static_cast<double>(std::max<int64_t>(1, n.b * n.hq));
  // Weights in all heads together. A million show a rate that is a twentieth off 0.1 past its
  // allowance. An ordinary case takes about as long with its readout as a plain one without.
  const double weights = draft.is_real() ? 1e6 : 3e4;
  room.pairs = std::min(room.pairs, weights * std::sqrt(draft.effort()) / heads);
  if (leaves_pattern_to_kernel(draft)) {
    // Each call reads Dv keys out. At Dv=128, the longer rows pass 4,096 keys.
    const double calls = draft.is_real() ? 36 : 10;
    room.keys = std::min(room.keys, calls * static_cast<double>(n.dv));
  }
  return room;
}

Extras weighting_shapes() {
  using namespace prefer;
  // Each is long along one axis, where a counter or a tile could wrap around.
  const auto seeded = [](const Preferences& sizes) {
    return Preferences{dropout_seed(true), causal(false), kv_len(false), cu_seqlens(false), D(4)}
        .with(sizes);
  };
  return {
      {kPrefill, seeded({dropout_p(0.1), B(2), Hq(2), Hkv(1), Dv(64), Lk(200)})},
      {kDecode, seeded({dropout_p(0.5), Hq(2), Hkv(1), Dv(128), Lq(3), Lk(4100)})},
      {kManyAndLong,
       seeded({B(1), Hq(1), Hkv(1), Dv(16), Lq(2100), Lk(14), more_queries_than_keys(true)})},
      {kBatches, seeded({dropout_p(0.5), B(17), Hq(4), Hkv(2), Dv(16), Lk(14)})},
      {kPrefill, seeded({Hq(32), Hkv(8), D(128), Lk(33), causal(true)})},  // Llama 3 8B
      {kMixed, {dropout_seed(true), cu_seqlens(true), Hq(2), Hkv(1), D(8), Dv(32), N(9), Lk(200)}},
      {kPrefill, {keep(true), B(2), Hq(4), Hkv(2), D(32), Lk(200)}},
      {kMixed, {keep(true), cu_seqlens(true), Hq(2), Hkv(1), D(8), N(9), Lk(260)}},
      {kPrefill, {weight("sigmoid"), Hq(4), Hkv(2), D(64), Lk(260), causal(true)}},
      {kDecode, {weight("sigmoid"), bias(true), Hq(4), Hkv(1), D(64), Lq(1), Lk(8200)}},
      {selection_readout(), {weight("sigmoid"), Hq(1), Hkv(1), D(4), Dv(32), Lq(17), Lk(2100)}},
  };
}

Extras weighting_shapes_with_gradients() {
  using namespace prefer;
  return {
      {kPrefill, {dropout_seed(true), Hq(2), Hkv(1), D(64), Lk(260), causal(true)}},
      {kPrefill, {keep(true), Hq(2), Hkv(1), D(32), Lk(260)}},
      {kPrefill, {weight("sigmoid"), Hq(2), Hkv(1), D(32), Lk(260), causal(true)}},
  };
}

}  // namespace attncheck::suites
