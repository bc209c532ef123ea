#include "properties/gate/variant_choice.h"

#include <algorithm>
#include <functional>

#include "core/error.h"
#include "core/stored/requests.h"
#include "properties/checks/properties.h"
#include "properties/gate/coverage.h"
#include "properties/gate/schedule.h"

namespace attncheck {
namespace {

using Variants = std::vector<const Variant*>;

// Leaves the variants that have all that --always names.
void keep_those_with(const GateOptions& options, Variants& variants) {
  for (const std::string& name : options.always) {
    if (contains(options.without, name)) {
      refuse("--always and --without both name {}", name);
    }
    Names known;
    const auto lacks_it = [&](const Variant* variant) {
      const Names own = optional_arguments_of(*variant);
      std::ranges::copy_if(own, std::back_inserter(known),
                           [&](const std::string& other) { return !contains(known, other); });
      return !contains(own, name);
    };
    const bool lost_one = std::erase_if(variants, lacks_it) > 0;
    if (!contains(known, name)) {
      refuse_unknown("name in --always", name, known);
    }
    if (lost_one && !options.variants.empty()) {
      refuse("--always {}: not every --variant has it", name);
    }
  }
}

// Leaves the variants that have every tensor that --dtype names.
void keep_those_with_types(const GateOptions& options, Variants& variants) {
  const auto fits = [&](const Variant* variant) { return has_types(*variant, options.types); };
  const auto misfit = std::ranges::find_if_not(variants, fits);
  if (misfit != variants.end() &&
      (!options.variants.empty() || std::ranges::none_of(variants, fits))) {
    type_params(**misfit, options.types);
    refuse("--dtype {}: {} lacks such a floating tensor",
           join(items_of(options.types), " --dtype "), (*misfit)->name);
  }
  std::erase_if(variants, std::not_fn(fits));
}

Variants selected_variants(const std::vector<Candidate>& candidates, const GateOptions& options) {
  for (const std::string& name : options.variants) {
    find_variant(name);
  }
  Variants variants;
  for (const Variant& variant : all_variants()) {
    const auto has_it = [&](const Candidate& candidate) {
      return contains(candidate.implementation->traits().variants, variant.name);
    };
    const bool is_in_model = !options.model || contains(options.model->variants(), variant.name);
    if (options.variants.empty() ? is_in_model && std::ranges::any_of(candidates, has_it)
                                 : contains(options.variants, variant.name)) {
      variants.push_back(&variant);
    }
  }
  if (variants.empty() && options.model) {
    refuse("--model {} has {}, and the kernel has none of these", options.model->name,
           join(options.model->variants()));
  }
  keep_those_with(options, variants);
  keep_those_with_types(options, variants);
  return variants;
}

void require_known_names(const Variants& variants, const GateOptions& options) {
  Names params;
  Names dims;
  for (const Variant* variant : variants) {
    for (const ParamSpec& spec : variant->params) {
      if (!contains(params, spec.name)) {
        params.push_back(spec.name);
      }
    }
    std::ranges::copy_if(variant->dim_names(), std::back_inserter(dims),
                         [&](const std::string& dim) { return !contains(dims, dim); });
  }
  for (const std::string& name : options.params.names()) {
    if (!contains(params, split(name, '.')[0])) {
      refuse_unknown("parameter", name, params);
    }
  }
  options.dims.require_known(dims);
  for (const std::string& name : options.properties) {
    const Property& property = find_property(name);
    const auto has_it = [&](const Variant* variant) { return property.applies_to(*variant); };
    if (std::ranges::none_of(variants, has_it)) {
      refuse(
          "property '{}' applies to none of the selected variants; `attncheck list` shows where it "
          "does",
          name);
    }
  }
}

void require_optional(const Variants& variants, const Names& ruled_out) {
  if (ruled_out.empty()) {
    return;
  }
  Names known;
  for (const Variant* variant : variants) {
    std::ranges::copy_if(optional_arguments_of(*variant), std::back_inserter(known),
                         [&](const std::string& name) { return !contains(known, name); });
  }
  known.insert(known.end(), edge_names().begin(), edge_names().end());
  for (const std::string& name : ruled_out) {
    if (!contains(known, name)) {
      refuse_unknown("name in --without", name, known);
    }
  }
}

}  // namespace

Names optional_arguments_of(const Variant& variant) {
  const Recipe recipe{.variant = variant.name, .property = kAgreement};
  return optional_arguments(generate_first_fit(recipe, {}).problem);
}

Variants variants_to_check(const std::vector<Candidate>& candidates, const GateOptions& options) {
  Variants variants = selected_variants(candidates, options);
  require_known_names(variants, options);
  require_optional(variants, options.without);
  return variants;
}

}  // namespace attncheck
