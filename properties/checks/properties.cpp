#include "properties/checks/properties.h"

#include "properties/checks/concealment.h"
#include "properties/checks/general.h"
#include "properties/checks/gradients.h"
#include "properties/checks/large.h"
#include "properties/checks/packing.h"
#include "properties/checks/reuse.h"
#include "properties/checks/scale_sign.h"
#include "properties/checks/state_carry.h"
#include "properties/checks/visible_nan.h"
#include "properties/presentations/presentation_suite.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

using Scope = Property::Scope;

Check causality(Subject& subject) {
  return unaffected_by(subject, conceal_future(subject), "causality", Demand::values_exact);
}

Check hidden_keys(Subject& subject) {
  return unaffected_by(subject, conceal_keys(subject), "hidden-keys", Demand::values_exact);
}

Property on(Property::Pass pass, Property property, std::string claimed_as = {}) {
  property.pass = pass;
  property.claimed_as = std::move(claimed_as);
  return property;
}

Property under_large(std::string name, std::string summary, Prepare prepare, Size size,
                     int64_t cases, Scope scope = Scope::every_variant) {
  return {.name = std::move(name),
          .summary = std::move(summary) + " (with --large)",
          .scope = scope,
          .largest = size,
          .prepare = prepare,
          .smallest = size,
          .pass = Property::Pass::either,
          .large_cases = cases};
}

Check hidden_nan(Subject& subject) {
  return unaffected_by(subject, everything_hidden(subject), "hidden-nan", Demand::tolerates_nan);
}

Check unused_nan(Subject& subject) {
  return unaffected_by(subject, subject.suite.conceal_unused(subject), "unused-nan",
                       Demand::tolerates_nan);
}

Check hidden_bits(Subject& subject) {
  return unaffected_by(subject, everything_hidden(subject), "hidden-bits", Demand::all_exact);
}

}  // namespace

bool Property::applies_to(const Variant& variant) const {
  if (variant.is_exact && (scope == Scope::unless_exact || pass == Pass::backward)) {
    return false;
  }
  const bool needs_claim = scope == Scope::where_claimed || !claimed_as.empty();
  return !needs_claim || claim_of(variant, name).has_value();
}

const std::vector<Property>& all_properties() {
  using enum Property::Pass;
  constexpr bool kPromise = true;
  // With a single tile, there is only one order in which to round.
  constexpr Size kSeveralTiles = Size::medium;
  static const std::vector<Property> properties = {
      {kAgreement, "outputs match the reference, on random inputs and on probes",
       Scope::every_case},
      on(either, {kEquivalence, "any two implementations are within their budgets of each other",
                  Scope::every_case}),
      on(either, {kInputsUnchanged, "inputs stay unchanged", Scope::every_case}),
      on(either, {kOutputsWritten, "every output element is written, and nothing beyond",
                  Scope::every_case}),
      on(either,
         {kDropout, "a dropout pattern has its rate, never repeats, and follows its seed",
          Scope::every_case},
         kDropout),
      {"causality", "future tokens change nothing", Scope::where_claimed, Size::large, causality},
      {"state-carry", "any split of a sequence gives what one call gives", Scope::where_claimed,
       Size::large, state_carry},
      {"packing", "packed sequences give what separate calls give", Scope::where_claimed,
       Size::medium, packing},
      {"masked-lattice", "absent cells, padding and the order of axes change nothing",
       Scope::where_claimed},
      {"hidden-keys", "hidden keys change nothing", Scope::where_claimed, Size::medium,
       hidden_keys},
      {"weights-sum", "attention weights sum to 1", Scope::where_claimed, Size::huge, weights_sum},
      {"linearity", "the output is linear in the values", Scope::where_claimed, Size::medium,
       linearity},
      {"rotation", "RoPE keeps norms and depends only on relative position", Scope::where_claimed},
      {"independence", "batch items and heads do not affect each other", Scope::unless_exact,
       Size::medium, independence},
      on(either, {"strides", "strided inputs give what contiguous ones give", Scope::every_variant,
                  Size::medium, strides}),
      on(either, {"reuse", "no call depends on an earlier one, or disturbs its result",
                  Scope::every_variant, Size::large, reuse}),
      // An axis that is longer than 1 in half of the cases is missed once in 4,000 runs.
      under_large("large-offsets", "offsets past 2^31 and 2^32 give what small ones give",
                  large_offsets, Size::small, 12),
      // Each case tries every kind of grid, but one tiny case in six is empty.
      under_large("large-grids", "more than 65,535 items, heads or tiles are all right",
                  large_grids, Size::tiny, 3, Scope::unless_exact),
      on(backward, {kGradients, "gradients match the reference", Scope::every_case}),
      on(backward,
         {"hidden-gradients", "no gradient reaches a future token, a hidden key or an absent cell",
          Scope::where_claimed, Size::medium, hidden_gradients},
         "hidden-nan"),
      on(backward, {"gradient-linearity", "gradients are linear in grad_out", Scope::every_variant,
                    Size::small, gradient_linearity}),
      on(either, {"determinism", "a second run gives the same bits", Scope::every_variant,
                  Size::large, determinism, kPromise, kSeveralTiles}),
      {"batch-invariance", "a batch item gives the same bits alone", Scope::unless_exact,
       Size::medium, batch_invariance, kPromise, kSeveralTiles},
      on(either, {"hidden-nan", "NaN and Inf change nothing where they are hidden",
                  Scope::where_claimed, Size::medium, hidden_nan, kPromise}),
      {"hidden-bits", "changing what is hidden changes no bit", Scope::where_claimed, Size::medium,
       hidden_bits, kPromise},
      {"unused-nan", "NaN and Inf change nothing in keys that no query sees", Scope::where_claimed,
       Size::medium, unused_nan, kPromise, Size::small},
      {.name = "unused-entries",
       .summary = "a page table's unused entries may hold any number",
       .scope = Scope::where_claimed,
       .is_promise = kPromise,
       .smallest = Size::small,
       .needs_tensor = "block_table"},
      {"visible-nan", "a NaN that is read shows in the output", Scope::unless_exact, Size::small,
       visible_nan, kPromise},
      {"scale-sign", "a negative scale leaves hidden keys hidden", Scope::where_claimed,
       Size::small, scale_sign, kPromise, Size::small},
  };
  return properties;
}

const Property& find_property(std::string_view name) {
  Names known;
  for (const Property& property : all_properties()) {
    if (property.name == name) {
      return property;
    }
    known.push_back(property.name);
  }
  refuse_unknown("property", name, known);
}

Check prepare_check(const Property& property, Subject& subject) {
  const auto own = subject.suite.checks.find(property.name);
  const Prepare prepare = own == subject.suite.checks.end() ? property.prepare : own->second;
  return with_variations(prepare != nullptr ? prepare(subject) : Check(), subject, property.name);
}

}  // namespace attncheck
