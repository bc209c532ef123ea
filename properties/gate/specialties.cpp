#include "properties/gate/specialties.h"

#include <algorithm>
#include <iterator>

#include "core/error.h"
#include "core/stored/names.h"

namespace attncheck {
namespace {

Limits asked_for_by(const Candidate& candidate, Limits limits) {
  std::erase_if(limits.specialties, [&](const std::string& name) {
    return !contains(candidate.implementation->traits().asks_for, name);
  });
  return limits;
}

}  // namespace

Limits with_specialties(const Variant& variant, const std::vector<Candidate>& candidates,
                        const Names& always, Limits limits) {
  for (const Specialty& specialty : variant.specialties) {
    if (specialty.is_users_own) {
      continue;
    }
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
    const auto is_replaced = [&](const TensorSchema& input) {
      return input.replaced_by == name && limits.types.contains(input.name);
    };
    const bool is_settled = std::ranges::any_of(variant.inputs, is_replaced) ||
                            limits.params.has(name) || limits.menus.contains(name) ||
                            contains(limits.without, name);
    if (lacking == specialty.arguments.end() &&
        (contains(always, name) || (!is_settled && std::ranges::any_of(candidates, asks)))) {
      limits.specialties.push_back(name);
      if (!specialty.stands_in_for.empty() && !contains(always, name) &&
          std::ranges::none_of(specialty.stands_in_for, is_available)) {
        limits.always.push_back(name);
        limits.needed.push_back(name);
      }
    }
  }
  return limits;
}

bool is_side_batch(const Limits& limits) {
  const auto is_needed = [&](const std::string& name) { return contains(limits.needed, name); };
  return !limits.specialties.empty() && std::ranges::none_of(limits.specialties, is_needed);
}

std::vector<Limits> by_batch(const Variant& variant, const std::vector<Candidate>& candidates,
                             const Limits& limits, bool gradients) {
  if (gradients && always_stores(variant, limits)) {
    return {};
  }
  const auto keeping = [&](bool of_storage, bool others) {
    Limits kept = limits;
    std::erase_if(kept.specialties, [&](const std::string& name) {
      return variant.find_specialty(name)->is_of_storage ? !of_storage || gradients : !others;
    });
    return kept;
  };
  if (!is_side_batch(limits)) {
    return {keeping(always_stores(variant, limits), true)};
  }
  std::vector<Limits> batches = {keeping(false, false)};
  for (const Limits& side : {keeping(false, true), keeping(true, false)}) {
    for (const Candidate& candidate : candidates) {
      const Limits own = asked_for_by(candidate, side);
      if (std::ranges::count(batches, own.specialties, &Limits::specialties) == 0) {
        batches.push_back(own);
      }
    }
  }
  return batches;
}

bool always_stores(const Variant& variant, const Limits& limits) {
  Names of_storage;
  for (const Specialty& specialty : variant.specialties) {
    if (specialty.is_of_storage && variant.has_param(specialty.name)) {
      of_storage.push_back(specialty.name);
    }
  }
  std::ranges::transform(storable_inputs(variant), std::back_inserter(of_storage), type_param_of);
  for (const TensorSchema& input : variant.inputs) {
    if (variant.find_input(descale_of(input.name)) != nullptr) {
      of_storage.push_back(descale_of(input.name));
    }
  }
  const auto is_of_storage = [&](const std::string& name) { return contains(of_storage, name); };
  const auto is_fixed_for_storage = [&](const std::string& name) {
    return is_of_storage(name) && limits.params.is_set(name);
  };
  return std::ranges::any_of(limits.needed, is_of_storage) ||
         std::ranges::any_of(limits.params.names(), is_fixed_for_storage);
}

bool draws_storage(const Variant& variant, const Limits& limits) {
  return always_stores(variant, limits) ||
         std::ranges::any_of(limits.specialties, [&](const auto& name) {
           return variant.find_specialty(name)->is_of_storage;
         });
}

Names implied_arguments(const Variant& variant, const Names& always, const Params& fixed) {
  Names implied;
  for (const Specialty& specialty : variant.specialties) {
    const auto is_implied = [&](const std::string& name) { return contains(implied, name); };
    if (contains(always, specialty.name) ||
        (variant.is_requested(specialty.name, always, fixed) &&
         std::ranges::none_of(specialty.arguments, is_implied))) {
      std::ranges::copy(specialty.arguments, std::back_inserter(implied));
    }
  }
  return implied;
}

Names of_undrawn_specialties(const Variant& variant, const Limits& limits) {
  Names names;
  for (const Specialty& specialty : variant.specialties) {
    if (!contains(limits.specialties, specialty.name)) {
      names.push_back(specialty.name);
      names.insert(names.end(), specialty.dims.begin(), specialty.dims.end());
    }
  }
  // Block scales come with a type, and descales are worth a mention only to a kernel that names
  // them.
  Names descales = {"descale", "descale_block", "q_descale", "k_descale", "v_descale"};
  for (const std::string& input : storable_inputs(variant)) {
    names.push_back(block_scales_of(input));
  }
  std::ranges::copy_if(descales, std::back_inserter(names), [&](const std::string& name) {
    return !limits.arguments || !limits.accepts(name);
  });
  for (const ParamSpec& spec : variant.params) {
    const auto is_drawn_with = [&](const std::string& specialty) {
      return contains(variant.find_specialty(specialty)->arguments, spec.name);
    };
    // One that a kernel names is worth a mention, as dropout_p is without a seed.
    const bool is_named = limits.arguments && contains(*limits.arguments, spec.name);
    const bool is_idle =
        spec.on_request && !is_named && std::ranges::none_of(limits.specialties, is_drawn_with);
    if (is_idle || contains(names, spec.goes_with)) {
      names.push_back(spec.name);
    }
  }
  return names;
}

}  // namespace attncheck
