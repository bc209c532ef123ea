#include "golden/selection.h"

#include <algorithm>

#include "core/error.h"
#include "core/stored/requests.h"
#include "properties/presentations/presentation_suite.h"

namespace attncheck::golden {

bool Selection::has_variant(const std::string& variant) const {
  return variants.empty() || contains(variants, variant);
}

Problem Selection::with_needs(const Problem& problem, uint64_t seed) const {
  Problem presented = presented_as_needed(problem, always, dims, seed);
  const Limits limits{.needed = always};
  if (const auto objection = limits.objection(presented)) {
    refuse("{}", *objection);
  }
  if (presented.example && !dims.allows_all(as_read(presented).dims)) {
    refuse("{} is outside --dim", as_read(presented).describe_dims());
  }
  return presented;
}

bool Selection::has_types_of(const Problem& problem) const {
  return has_types(*problem.variant, types) && std::ranges::all_of(types, [&](const auto& asked) {
           const auto& [name, type] = asked;
           if (problem.variant->find_input(name) == nullptr) {
             return problem.output_spec(name).dtype == type;
           }
           return problem.find(name) == nullptr || problem.stored_type(name) == type;
         });
}

Params Selection::params_for(const Variant& variant) const {
  Params own;
  std::vector<ParamSpec> specs;
  for (const ParamSpec& spec : variant.params) {
    if (params.has(spec.name)) {
      own = own.with_value_of(spec.name, params);
      specs.push_back(spec);
    }
  }
  return resolve_params(own, specs);
}

void Selection::require_valid() const {
  Names known_params;
  Names known_dims;
  const auto add_once = [](Names& names, const std::string& name) {
    if (!contains(names, name)) {
      names.push_back(name);
    }
  };
  for (const std::string& name : variants.empty() ? variant_names() : variants) {
    const Variant& variant = find_variant(name);
    params_for(variant);
    for (const ParamSpec& spec : variant.params) {
      add_once(known_params, spec.name);
    }
    for (const std::string& dim : variant.dim_names()) {
      add_once(known_dims, dim);
    }
  }
  for (const std::string& name : params.names()) {
    if (!contains(known_params, split(name, '.')[0])) {
      refuse_unknown("parameter", name, known_params);
    }
  }
  dims.require_known(known_dims);
}

}  // namespace attncheck::golden
