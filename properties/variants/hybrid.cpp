#include <algorithm>
#include <cmath>

#include "properties/checks/unused_keys.h"
#include "properties/variants/parts.h"

namespace attncheck::suites {
namespace {

// Query-key pairs in a case. The ensemble visits each a dozen times or more.
constexpr double kHybridPairs = 2e4;
// The same times the head size, at real shapes: about a second.
constexpr double kMostHybridWork = 4e6;

void draw_hybrid(Draft& draft) {
  add_hybrid_weights(draft, "", draw_hybrid_context(draft));
}

Conventions hybrid_conventions(const Problem& problem) {
  Conventions found = {{"linear_scope=all: its linear path sums over every key",
                        with_params(problem, {"linear_scope=all"})}};
  for (const char* assignment :
       {"linear_scope=visible", "causal=false", "causal=true", "softcap=0", "rope_base=10000"}) {
    found.push_back({assignment, with_params(problem, {assignment})});
  }
  for (const TensorSpec& spec : problem.input_specs) {
    if (spec.name.ends_with("alpha_router.0.weight")) {
      // sigmoid(−x) = 1 − sigmoid(x)
      Case swapped = problem.to_case();
      for (const std::string& name :
           {spec.name, spec.name.substr(0, spec.name.rfind('.')) + ".bias"}) {
        std::vector<double> values = problem.input(name).values();
        std::ranges::transform(values, values.begin(), std::negate());
        swapped.inputs[name] = Tensor::from_values(spec.dtype, problem.input(name).shape(), values);
      }
      found.push_back({"α and 1−α swapped", swapped});
    }
  }
  return found;
}

}  // namespace

void choose_hybrid_params(Draft& draft, const std::string& prefix) {
  draft.choose(prefix + "causal", {"true", "false"}, 0.25);
  draft.choose(prefix + "softcap", {"0", "1.5", "5"}, 0.35);
  draft.choose(prefix + "rope_base", {"10000", "100", "500000"}, 0.3);
  draft.choose(prefix + "linear_scope", {"visible", "all"}, 0.2);
}

Heads draw_hybrid_context(Draft& draft) {
  choose_hybrid_params(draft, "");
  const int64_t b = draft.batch();
  const Heads heads = draw_heads(draft, /*even_size=*/true);
  const auto units = static_cast<double>(std::max<int64_t>(b, 1) * heads.count);
  const double pairs =
      draft.room(kHybridPairs / units, kMostHybridWork / units / static_cast<double>(heads.size));
  const bool is_long = draft.size() > Size::medium;
  const bool has_past = draft.uses("past_k", is_long ? 1 : 0.4);
  const int64_t past = has_past ? draft.length("P", draft.size(), pairs) : 0;
  const double most =
      std::min(std::max(std::sqrt(pairs), 70.0), pairs / static_cast<double>(past + 1));
  const int64_t length = draft.length("L", draft.size(), most);
  draft.require_room("scores", units * length * (past + length), draft.capacity().scores);
  draft.add("x", {b, length, heads.channels()}, layer_input(draft));
  if (has_past) {
    draft.add("past_k", {b, heads.count, past, heads.size}, gaussian());
    draft.add("past_v", {b, heads.count, past, heads.size}, gaussian());
  }
  if (draft.uses("mask", 0.35)) {
    add_mask(draft, {b, heads.count, length, past + length});
  }
  return heads;
}

void add_hybrid_weights(Draft& draft, const std::string& prefix, Heads heads) {
  for (const char* projection : {"q_proj", "k_proj", "v_proj", "o_proj"}) {
    draft.add_weight(prefix + projection + ".weight", heads.channels(), heads.channels());
  }
  draft.add_weight(prefix + "alpha_router.0.weight", heads.count, heads.channels());
  draft.add(prefix + "alpha_router.0.bias", {heads.count}, gaussian());
}

Suite hybrid() {
  using namespace prefer;
  std::vector<Probe> probes = layer_probes(Size::very_large);
  probes.push_back(
      {.name = "empty rows", .largest = Size::small, .preferred = {mask(true), empty_rows(true)}});
  return {.default_cases = 96,
          .draw = draw_hybrid,
          .probes = probes,
          .preferred_by_property = {{"hidden-keys", {mask(true)}},
                                    {"unused-nan", {mask(true), past_k(true), left_padding(true)}}},
          .real_shapes = {{kPrefill, {H(16), D(4), L(17), past_k(false)}},
                          {kDecode, {H(1), D(128), L(1), P(520)}},
                          {kDecode, {B(9), H(8), D(4), L(1), P(260)}},
                          {kPrefill, {H(2), D(64), L(5), P(33)}},
                          {kManyAndLong, {B(2), H(4), D(4), L(2), P(2100)}}},
          .edges = with_each({Edge::zero_rows}),
          .conceal_unused = unused_past_keys,
          .conventions = hybrid_conventions};
}

}  // namespace attncheck::suites
