#include <cmath>

#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

// A row has this length, up to rounding.
Pattern signs_of_length(double length) {
  return [=](const Place& at) {
    return (at.uniform() < 0.5 ? -length : length) / at.root_of_size(-1);
  };
}

void draw_gated_delta(Sketch& sketch) {
  sketch.settle("B", 1);
  const int64_t key_heads = sketch.settle("H", 1);
  const int64_t readers =
      sketch.settle("Hq", key_heads, [&](int64_t heads) { return heads % key_heads == 0; });
  sketch.settle("Hv", key_heads, [&](int64_t heads) {
    return heads == key_heads || (heads > 0 && heads % readers == 0);
  });
  sketch.settle("L", 6);
  sketch.settle("Dv", sketch.settle("D", 4));
  sketch.add("q", {"B", "Hq", "L", "D"});
  sketch.add("k", {"B", "H", "L", "D"}, signs_of_length(1));
  sketch.add("v", {"B", "Hv", "L", "Dv"});
  sketch.add_optional("log_decay", {"B", "Hv", "L"}, TensorRole::wide);
  sketch.add_optional(
      "beta", {"B", "Hv", "L"},
      sketch.specialty() == "wide_beta" ? TensorRole::wide : TensorRole::activation);
  sketch.add_optional("state_s", {draw_sequences(sketch), "Hv", "D", "Dv"}, TensorRole::wide);
}

std::vector<Design> decay_designs(const Choice& beta, const Choice& state) {
  const Names per_channel = {"B", "Hv", "L", "D"};
  const Pattern loud_and_quiet = [](const Place& at) {
    return at.normal() * (at[-2] % 2 == 0 ? 32 : 0x1p-5);
  };
  return {
      {"decay-only", "a correction without beta", "", {{"log_decay", uniform(-1, 0)}, state}},
      {"decay-per-channel",
       "one decay for all channels, or decays along Dv",
       "L=20",
       {{"log_decay", uniform(-1, 0), per_channel}, beta, state}},
      {"strong-decay",
       "exp of a sum of log-decays that overflows",
       "L=40",
       {{"log_decay", uniform(-12, 0)}, beta}},
      {"strong-decay-per-channel",
       "exp of a sum of log-decays that overflows",
       "L=40",
       {{"log_decay", uniform(-12, 0), per_channel}, beta}},
      {"forgetting", "log-decays clamped", "", {{"log_decay", all(-20)}, {"v", loud_and_quiet}}},
      {"reset",
       "running sums of log-decays held in 16 bits",
       "L=12",
       {{"log_decay", cycle({-200, -0.04, -0.04, -0.04, -0.04, -0.04})}}},
      {"no-decay", "a log-decay of 0 mishandled", "L=70", {{"log_decay", all(0)}, beta}},
      {"faint-decay",
       "decay factors or a state held in too few bits",
       "L=300",
       {{"log_decay", all(-0.0012)}, {"v", normal(1, 4)}}}};
}

void add_delta_specialties(Family& family, const Choice& decay, const Choice& beta,
                           const Choice& state) {
  const Choice keys = {"k", normal(3)};
  const auto every_other = [](double factor) -> Pattern {
    return [=](const Place& at) { return at.normal() * (at[-2] % 2 == 1 ? factor : 1); };
  };
  const auto on_both = [&](const Pattern& rows) {
    return std::vector<Choice>{{"q", rows}, {"k", rows}, beta};
  };
  add_specialty(family, "qk_norm",
                {{"qk-norm",
                  "q or k left as it is, or q scaled first",
                  "qk_norm=true H=2",
                  {keys, decay, beta}},
                 {"qk-norm-wide",
                  "a length from the first channels only",
                  "qk_norm=true D=128 Dv=4",
                  {keys, beta}},
                 {"qk-norm-zero-rows", "a division by a length of 0", "qk_norm=true",
                  on_both(every_other(0))},
                 {"qk-norm-quiet-rows", "another epsilon, or one outside the root", "qk_norm=true",
                  on_both(every_other(0x1p-11))},
                 {"qk-norm-loud-rows", "squares that overflow f16", "qk_norm=true",
                  on_both(every_other(512))}});
  add_specialty(family, "value_heads",
                {{"value-heads",
                  "the wrong key head for a value head, or gates by key head",
                  "B=2 H=2 Hv=6",
                  {decay, beta, state}},
                 {"value-heads-packed",
                  "the wrong state for a value head of a sequence",
                  "L=8 N=3 H=2 Hv=4",
                  {decay, beta, state, {"cu_seqlens", cycle({0, 3, 3, 8})}}}});
  add_specialty(family, "wide_beta",
                {{"wide-beta",
                  "an f32 beta read in the type of q",
                  "H=2",
                  {decay, beta},
                  {DType::f64, DType::f32}}});
}

}  // namespace

Family gated_delta_family() {
  const Choice decay = {"log_decay", uniform(-0.5, 0)};
  const Choice beta = {"beta", uniform(0, 1)};
  const Choice state = {"state_s", normal()};
  const Choice offsets = {"cu_seqlens", cycle({0, 3, 3, 8})};
  const Pattern same_key = [](const Place& at) { return 1 / at.root_of_size(-1); };
  const Pattern nan_at_end =
      except(normal(), NAN, [](const Place& at) { return at[-2] == at.size(-2) - 1; });
  Family family{
      "gated_delta",
      "",
      draw_gated_delta,
      {{"random", "any gross error", "B=2 H=2 D=8 Dv=3", {decay, beta}},
       {"plain", "a decay or a correction that was not asked for"},
       {"one-token", "a token left out of its own sum", "L=1", {decay, beta}},
       {"readout", "a future token seen", "D=8", {decay, beta, {"v", one_hot()}}},
       {"scale", "a given scale ignored", "scale=0.3", {beta}},
       {"grouped-heads", "the wrong key head for a query head", "H=2 Hq=4", {decay, beta}},
       {"state", "an initial state ignored or transposed", "B=2 H=2 L=2", {decay, beta, state}},
       {"decode", "a state carried wrongly through one token", "L=1 Dv=3", {decay, beta, state}},
       {"no-tokens", "a state cleared by a call with no tokens", "L=0", {decay, beta, state}},
       {"chunks",
        "a state carried wrongly between chunks, or through a short last one",
        "L=133 D=8",
        {{"log_decay", uniform(-0.1, 0)}, beta, state}},
       {"short-keys", "keys normalized unasked", "", {{"k", signs_of_length(0.5)}, beta}},
       {"long-keys", "keys clipped to length 1", "", {{"k", signs_of_length(2)}, decay}},
       {"past-32", "a state carried wrongly into a second chunk of 32", "L=35", {beta}},
       {"negative-scale", "the sign of the scale lost", "scale=-0.25", {beta}},
       {"beta-0-and-1", "a division by beta", "", {{"beta", cycle({1, 0, 1})}, state}},
       {"beta-past-1", "beta clamped", "", {{"beta", uniform(1.2, 1.9)}}},
       {"repeated-keys",
        "an unstable or truncated inverse within a chunk",
        "L=70",
        {{"k", same_key}, {"beta", all(0.9)}}},
       {"packed", "a state that crosses into the next sequence", "L=8 N=3", {decay, beta, offsets}},
       {"packed-states",
        "the wrong state for a sequence, or none for an empty one",
        "L=8 N=3 H=2",
        {decay, beta, offsets, state}},
       {"future-nan",
        "a future token multiplied by 0",
        "",
        {decay, beta, {"v", nan_at_end}},
        {},
        kHiddenNan}}};
  const std::vector<Design> more = decay_designs(beta, state);
  family.designs.insert(family.designs.end(), more.begin(), more.end());
  family.with_gradients = {{"random", "any gross error"},
                           {"grouped-heads", "gradients not summed over a group of heads"},
                           {"state", "a wrong gradient of the initial state"},
                           {"past-32", "a gradient that stops at the edge of a chunk"},
                           {"decay-per-channel", "grad.log_decay summed over channels"},
                           {"packed-states", "gradients that cross between sequences"}};
  add_delta_specialties(family, decay, beta, state);
  family.values = "v";
  return family;
}

}  // namespace attncheck::golden
