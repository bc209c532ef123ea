#include "properties/gate/specialties.h"

#include <algorithm>

#include "core/error.h"

namespace attncheck {

Limits with_specialties(const Variant& variant, const std::vector<Candidate>& candidates,
                        const Names& always, Limits limits) {
  for (const Specialty& specialty : variant.specialties) {
    const std::string& name = specialty.name;
    const auto is_available = [&](const std::string& argument) {
      return limits.accepts(argument) || limits.params.is_set(argument);
    };
    const auto lacking = std::ranges::find_if_not(specialty.arguments, is_available);
    if (contains(always, name) && lacking != specialty.arguments.end() && *lacking != name) {
      refuse("--always {} needs '{}', which the kernel does not take and --param does not fix",
             name, *lacking);
    }
    const auto asks = [&](const Candidate& candidate) {
      return contains(candidate.implementation->traits().asks_for, name);
    };
    const bool is_settled =
        limits.params.has(name) || limits.menus.contains(name) || contains(limits.without, name);
    if (lacking == specialty.arguments.end() &&
        (contains(always, name) || (!is_settled && std::ranges::any_of(candidates, asks)))) {
      limits.specialties.push_back(name);
    }
  }
  return limits;
}

bool is_side_batch(const Limits& limits) {
  const auto is_needed = [&](const std::string& name) { return contains(limits.needed, name); };
  return !limits.specialties.empty() && std::ranges::none_of(limits.specialties, is_needed);
}

Names of_undrawn_specialties(const Variant& variant, const Limits& limits) {
  Names names;
  for (const Specialty& specialty : variant.specialties) {
    if (!contains(limits.specialties, specialty.name)) {
      names.push_back(specialty.name);
      names.insert(names.end(), specialty.dims.begin(), specialty.dims.end());
    }
  }
  for (const ParamSpec& spec : variant.params) {
    if (contains(names, spec.goes_with)) {
      names.push_back(spec.name);
    }
  }
  return names;
}

}  // namespace attncheck
