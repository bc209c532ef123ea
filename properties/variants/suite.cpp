#include "properties/variants/suite.h"

#include "properties/checks/properties.h"

namespace attncheck {

const Suite& suite_for(std::string_view variant) {
  static const std::map<std::string_view, Suite> kSuites = {
#define ATTNCHECK_VARIANT(name) {#name, suites::name()},
#include "properties/variants/variants.inc"
  };
  return kSuites.at(variant);
}

std::optional<Params> claim_of(const Variant& variant, std::string_view property) {
  const std::string& other_name = find_property(property).claimed_as;
  for (const Claim& claim : variant.claims) {
    if (claim.property == property || claim.property == other_name) {
      return claim.where;
    }
  }
  return std::nullopt;
}

Case with_params(const Problem& problem, const Names& assignments) {
  Case changed = problem.to_case();
  changed.params = changed.params.merged(Params::from_assignments(assignments));
  return changed;
}

Case without_inputs(const Problem& problem, const Names& inputs) {
  Case changed = problem.to_case();
  for (const std::string& name : inputs) {
    changed.inputs.erase(name);
  }
  return changed;
}

}  // namespace attncheck
