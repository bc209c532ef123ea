#include "properties/variants/suite.h"

#include "properties/checks/properties.h"

namespace attncheck {

const Suite& suite_for(std::string_view variant) {
  static const std::map<std::string_view, Suite> kSuites = {
      {"softmax", suites::softmax()},
      {"linear", suites::linear()},
      {"gated_delta", suites::gated_delta()},
      {"rope", suites::rope()},
      {"axial_contract", suites::axial_contract()},
      {"rmsnorm", suites::rmsnorm()},
      {"swiglu", suites::swiglu()},
      {"fractal", suites::fractal()},
      {"hybrid", suites::hybrid()},
      {"transformer_layer", suites::transformer_layer()},
      {"axial", suites::axial()},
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
