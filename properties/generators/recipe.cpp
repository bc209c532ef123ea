#include "properties/generators/recipe.h"

#include <algorithm>

#include "core/presentations/presentation.h"
#include "properties/generators/edges.h"

namespace attncheck {
namespace {

Names changed_params(const Problem& problem) {
  Names names;
  for (const ParamSpec& spec : problem.variant->params) {
    if (!problem.given.is_set(spec.name)) {
      continue;
    }
    const std::string fallback = spec.default_value.empty() ? "null" : spec.default_value;
    const Params defaults = Params::parse("{\"" + spec.name + "\":" + fallback + "}");
    if (!defaults.conflicts(problem.given).empty() ||
        (spec.kind == ParamSpec::Kind::object && !problem.given.nested(spec.name).empty())) {
      names.push_back(spec.name);
    }
  }
  return names;
}

// A derived problem gets its subject's presentation when it is run, and with it those tensors.
bool has_argument(const Problem& problem, const std::string& name, const Limits& limits) {
  if (const Specialty* specialty = problem.variant->find_specialty(name)) {
    const bool is_wide_anyway = problem.find(specialty->widens) && byte_size(problem.storage) > 2;
    return specialty->is_in(problem) || is_wide_anyway;
  }
  const auto states_it = [&](const std::string& marker) {
    return contains(limits.needed, marker) &&
           contains(chosen_by(*problem.variant, marker).second, name);
  };
  const bool is_spelled = problem.example && contains(problem.example->spelling, name);
  return problem.inputs.contains(name) || is_spelled || contains(changed_params(problem), name) ||
         std::ranges::any_of(limits.offered, states_it);
}

}  // namespace

bool Limits::accepts(std::string_view argument) const {
  const std::string_view whole = argument.substr(0, argument.find('.'));
  return !contains(without, whole) && (!arguments || contains(*arguments, whole));
}

std::optional<std::string> Limits::objection(const Problem& problem) const {
  if (!dims.allows_case(problem)) {
    return problem.describe_dims() + " is outside --dim " + join(dims.items(), " --dim ");
  }
  if (const Names differing = params.conflicts(problem.given); !differing.empty()) {
    return "it needs another value of the fixed parameter " + differing[0];
  }
  for (const std::string& name : needed) {
    if (!has_argument(problem, name, *this)) {
      return "it lacks " + name + ", which --always names";
    }
  }
  if (!arguments && without.empty()) {
    return std::nullopt;
  }
  for (const std::string& name : changed_params(problem)) {
    // A tensor's own type says which it is.
    const bool is_plain_type =
        name.ends_with("_type") && is_float(parse_stored_type(problem.given.word(name)));
    if (!accepts(name) && !params.has(name) && !is_plain_type) {
      return "it needs the parameter " + name;
    }
  }
  for (const TensorSpec& spec : problem.input_specs) {
    if (spec.optional && spec.role != TensorRole::weight && !accepts(spec.name)) {
      return "it needs the tensor " + spec.name;
    }
  }
  return std::nullopt;
}

Names features_of(const Problem& problem) {
  Names features;
  for (const std::string& name : changed_params(problem)) {
    // An expression is long, and the same in all cases.
    const bool is_mod = name == kScoreMod || name == kMaskMod;
    features.push_back(is_mod ? name : name + "=" + problem.given.text(name));
  }
  for (const TensorSpec& spec : problem.input_specs) {
    if (spec.optional) {
      features.push_back(spec.name);
    }
  }
  for (const Specialty& specialty : problem.variant->specialties) {
    if (specialty.is_in(problem) && !contains(specialty.arguments, specialty.name)) {
      features.push_back(specialty.name);
    }
  }
  if (problem.has_gradients()) {
    features.emplace_back(kGradOut);
  }
  return features;
}

Names edges_of(const Recipe& recipe) {
  Names edges;
  for (const auto& [name, value] : recipe.choices) {
    if (value != 0 && contains(edge_names(), name)) {
      edges.push_back(name);
    }
  }
  return edges;
}

}  // namespace attncheck
