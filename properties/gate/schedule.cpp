#include "properties/gate/schedule.h"

#include "core/error.h"

namespace attncheck {
namespace {

// Each scenario goes through these in turn, so that a default run is sure to reach every size.
constexpr Size kSizes[] = {Size::small,  Size::tiny,  Size::medium, Size::small,
                           Size::large,  Size::tiny,  Size::small,  Size::very_large,
                           Size::medium, Size::small, Size::huge,   Size::tiny};

}  // namespace

Schedule::Schedule(const Variant& variant, const Names& named, const Params& fixed, uint64_t seed,
                   bool gradients)
    : variant_(variant),
      seed_(mix(seed, gradients ? gradient_of(variant.name) : variant.name)),
      gradients_(gradients) {
  const Suite& suite = suite_for(variant.name);
  std::vector<Scenario> own;
  bool wants_probes = false;
  for (const Property& property : all_properties()) {
    const bool forced = contains(named, property.name);
    if (((!named.empty() || property.large_cases > 0) && !forced) ||
        !property.applies_to(variant) || !property.runs_with(gradients)) {
      continue;
    }
    if (property.scope == Property::Scope::every_case) {
      wants_probes = true;
    } else if (forced ||
               claim_of(variant, property.name).value_or(Params()).conflicts(fixed).empty()) {
      const auto preferred = suite.preferred_by_property.find(property.name);
      const bool prefers = preferred != suite.preferred_by_property.end();
      own.push_back({&property,
                     {"random", property.largest, prefers ? preferred->second : "{}", kGraded,
                      property.smallest}});
    }
  }
  // A backward pass has few properties, and would otherwise spend too few cases on each.
  if (gradients && wants_probes) {
    const std::vector<Scenario> once = own;
    own.insert(own.end(), once.begin(), once.end());
  }
  // Probes and properties alternate, so that even a few cases have both.
  const size_t probes = wants_probes ? suite.probes.size() : 0;
  for (size_t i = 0; i < std::max(probes, own.size()); ++i) {
    if (i < probes && !(gradients && contains(suite.forward_probes, suite.probes[i].name))) {
      scenarios_.push_back({&find_property(gradients ? kGradients : kAgreement), suite.probes[i]});
    }
    if (i < own.size()) {
      scenarios_.push_back(own[i]);
    }
  }
  for (Scenario& scenario : scenarios_) {
    const Size most = gradients ? suite.largest_with_gradients : Size::huge;
    scenario.probe.largest = std::min(scenario.probe.largest, most);
    scenario.probe.smallest = std::min(scenario.probe.smallest, most);
  }
  if (gradients && wants_probes) {
    for (const Probe& probe : suite.backward_probes) {
      scenarios_.push_back({&find_property(kGradients), probe});
    }
  }
}

int64_t Schedule::share_of(int64_t cases) const {
  // A case with gradients costs about as much as this many without.
  constexpr int64_t kCostOfGradients = 3;
  return gradients_ ? (cases + kCostOfGradients - 1) / kCostOfGradients : cases;
}

int64_t Schedule::default_cases(DType dtype) const {
  // A property that runs by itself gets more rounds, though not all the time of a whole run.
  constexpr int64_t kMostRounds = 4 * std::ssize(kSizes);
  // Few kernels run in f64, and its oracle is the slowest.
  const int64_t cases = suite_for(variant_.name).default_cases / (dtype == DType::f64 ? 2 : 1);
  return std::min(share_of(cases), kMostRounds * std::ssize(scenarios_));
}

Recipe Schedule::recipe(DType dtype, int64_t index) const {
  const int64_t place = index % std::ssize(scenarios_);
  const Scenario& scenario = scenarios_[place];
  const Size size = kSizes[(index / std::ssize(scenarios_) + place) % std::ssize(kSizes)];
  const Size fallback = std::min(Size::small, scenario.probe.largest);
  return {
      .variant = variant_.name,
      .dtype = dtype,
      .property = scenario.property->name,
      .probe = scenario.probe.name,
      .preferred = scenario.probe.preferred,
      .graded = scenario.probe.graded,
      .size = std::max(size > scenario.probe.largest ? fallback : size, scenario.probe.smallest),
      .seed = mix(mix(seed_, name_of(dtype)), index),
      .gradients = gradients_};
}

Generated generate(const Recipe& recipe, const Limits& limits) {
  const Params claimed = claim_of(find_variant(recipe.variant), recipe.property).value_or(Params());
  Draft draft(recipe, limits, claimed.merged(limits.params), Params::parse(recipe.preferred));
  suite_for(recipe.variant).draw(draft);
  if (recipe.gradients) {
    Case forward = draft.drawn();
    forward.params = forward.params.merged(limits.params);
    const Shape shape = validate(forward).output_specs[0].shape;
    // One-hot rows make grad.v a readout of the weights, as one-hot values do for `out`.
    const bool readout = recipe.probe.ends_with("readout");
    draft.add(kGradOut, shape, readout ? one_hot(shape.back()) : gaussian());
  }
  Case drawn = draft.drawn();
  drawn.params = drawn.params.merged(limits.params);
  Generated generated{draft.recipe(), validate(drawn)};
  if (const auto objection = limits.objection(generated.problem)) {
    refuse("{}: {}", recipe.variant, *objection);
  }
  return generated;
}

Generated generate_first_fit(Recipe recipe, const Limits& limits) {
  // Limits that one draw in ten fits are missed here once in 30 times.
  constexpr int kAttempts = 32;
  for (int attempt = 1;; ++attempt) {
    try {
      return generate(recipe, limits);
    } catch (const InputError&) {
      if (attempt == kAttempts) {
        throw;
      }
    }
    recipe.seed = mix(recipe.seed, attempt);
    // What the probe prefers may be just what the limits rule out.
    recipe.preferred = attempt < kAttempts / 4 ? recipe.preferred : "{}";
  }
}

}  // namespace attncheck
