#include "properties/gate/schedule.h"

#include <algorithm>

namespace attncheck {
namespace {

// Each scenario goes through these in turn, so that a default run is sure to reach every size.
constexpr Size kSizes[] = {Size::small,  Size::tiny,  Size::medium, Size::small,
                           Size::large,  Size::tiny,  Size::small,  Size::very_large,
                           Size::medium, Size::small, Size::huge,   Size::tiny};

}  // namespace

Schedule::Schedule(const Variant& variant, const Names& named, const Params& fixed, uint64_t seed,
                   bool gradients, const Names& offered)
    : variant_(variant),
      seed_(mix(seed, gradients ? gradient_of(variant.name) : variant.name + join(offered))),
      gradients_(gradients) {
  const Suite& suite = suite_for(variant.name);
  std::vector<Scenario> own;
  bool wants_probes = false;
  for (const Property& property : all_properties()) {
    const bool forced = contains(named, property.name);
    const bool has_form = property.needs_tensor.empty() || contains(offered, property.needs_tensor);
    if (!has_form || ((!named.empty() || property.large_cases > 0) && !forced) ||
        !property.applies_to(variant) || !property.runs_with(gradients)) {
      continue;
    }
    if (property.scope == Property::Scope::every_case) {
      wants_probes = true;
    } else if (forced ||
               claim_of(variant, property.name).value_or(Params()).conflicts(fixed).empty()) {
      Probe probe = kRandom.from(property.smallest).up_to(property.largest);
      if (suite.preferred_by_property.contains(property.name)) {
        probe.preferred = suite.preferred_by_property.at(property.name);
      }
      own.push_back({&property, probe});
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
    if (i < probes && !(gradients && suite.probes[i].forward_only)) {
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
      .probe = scenario.probe,
      .size = std::max(size > scenario.probe.largest ? fallback : size, scenario.probe.smallest),
      .seed = seed_of(dtype, index),
      .gradients = gradients_};
}

uint64_t Schedule::seed_of(DType dtype, int64_t index) const {
  return mix(mix(seed_, name_of(dtype)), index);
}

std::optional<int64_t> Schedule::first_of(std::string_view property) const {
  const auto found = std::ranges::find_if(
      scenarios_, [&](const Scenario& scenario) { return scenario.property->name == property; });
  return found == scenarios_.end() ? std::nullopt : std::optional(found - scenarios_.begin());
}

}  // namespace attncheck
