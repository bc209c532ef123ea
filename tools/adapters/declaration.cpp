#include "tools/adapters/declaration.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "core/error.h"
#include "core/presentations/presentation.h"
#include "core/weighting.h"
#include "properties/generators/dim_rules.h"

namespace attncheck::adapters {
namespace {

constexpr const char* kEveryGradient = "grad.*";

std::optional<std::string> unknown_argument(const Names& named, const Problem& problem) {
  const Names known = keywords_of(problem);
  for (const std::string& name : named) {
    if (!contains(known, name)) {
      const auto nearest = nearest_name(name, known);
      return fmt::format(
          "it takes '{}', which {} does not have{}. The names are: {}", name, problem.variant->name,
          nearest ? fmt::format(" (the nearest name is '{}')", *nearest) : "", join(known));
    }
  }
  return std::nullopt;
}

std::optional<std::string> partial_spelling(const Names& arguments, const Variant& variant) {
  for (const std::string& marker : presentation_markers(variant)) {
    for (const std::string& name : chosen_by(variant, marker).second) {
      if (contains(arguments, marker) && !contains(arguments, name)) {
        return fmt::format("it takes '{}', but not '{}', which goes with that", marker, name);
      }
    }
  }
  return std::nullopt;
}

void require_among(std::string_view kind, const Names& names, const Names& known) {
  for (const std::string& name : names) {
    if (!contains(known, name) && !contains(known, split(name, '.')[0])) {
      refuse_unknown(kind, name, known);
    }
  }
}

// With the gradients that a case of its variant might ask for.
Names outputs_of(const Problem& example) {
  Names names;
  std::ranges::transform(example.output_specs, std::back_inserter(names), &TensorSpec::name);
  for (const TensorSpec& spec : example.input_specs) {
    names.push_back(gradient_of(spec.name));
  }
  std::ranges::transform(example.absent, std::back_inserter(names), gradient_of);
  std::ranges::copy(absent_outputs(example), std::back_inserter(names));
  return names;
}

std::optional<Params> resolved_with(const Problem& problem, const Params& given) try {
  return validate({problem.variant->name, given, problem.inputs}).params;
} catch (const InputError&) {
  return std::nullopt;
}

// Whether the answer stays the same for a kernel that has its own value of a parameter, or none.
bool is_indifferent(const Problem& problem, const ParamSpec& spec, const Params& fixed) {
  const Params without = problem.given.without(spec.name);
  const Params assumed = fixed.has(spec.name)
                             ? problem.given.merged(Params().with_value_of(spec.name, fixed))
                             : without;
  const bool both_default =
      !fixed.has(spec.name) && problem.params.json().at(spec.name).dump() == spec.default_value;
  if (both_default || assumed.json() == problem.given.json()) {
    return true;
  }
  // A convention with no default, as `align` is, may be left out just where it does not matter.
  if (spec.kind == ParamSpec::Kind::word && spec.default_value == "null" &&
      resolved_with(problem, without)) {
    return true;
  }
  const auto resolved = resolved_with(problem, assumed);
  return resolved && resolved->json().at(spec.name) == problem.params.json().at(spec.name);
}

}  // namespace

Names absent_outputs(const Problem& problem) {
  return has_sigmoid_weights(problem.params) ? Names{"lse"} : Names();
}

Names keywords_of(const Problem& problem) {
  Names names;
  const Problem forward = problem.forward();
  for (const TensorSpec& spec : forward.input_specs) {
    const bool is_weight = spec.role == TensorRole::weight;
    if (is_weight && !contains(names, "weights")) {
      names.emplace_back("weights");
    }
    names.push_back(spec.name);
  }
  names.insert(names.end(), problem.absent.begin(), problem.absent.end());
  for (const ParamSpec& spec : problem.variant->params) {
    names.push_back(spec.name);
  }
  for (const TensorSpec& spec : forward.output_specs) {
    if (!problem.variant->updates_in_place(spec.name)) {
      names.push_back(spec.name);
    }
  }
  std::ranges::copy(absent_outputs(problem), std::back_inserter(names));
  std::erase(names, kGradOut);
  if (!problem.variant->is_exact) {
    names.emplace_back(kGradOut);
  }
  std::erase_if(names, [](const std::string& name) { return name.find('.') != std::string::npos; });
  return names;
}

Names Declaration::replacements_in(const Variant& variant) const {
  Names names;
  for (const TensorSchema& input : variant.inputs) {
    const std::string& param = input.replaced_by;
    if (by_signature && !param.empty() && !contains(*arguments, input.name) &&
        (contains(*arguments, param) || params.is_set(param))) {
      names.push_back(param);
    }
  }
  return names;
}

bool Declaration::writes(const std::string& output) const {
  return contains(outputs, output) || (is_gradient(output) && contains(outputs, kEveryGradient));
}

bool Declaration::gives_gradients() const {
  return by_signature ? contains(*arguments, kGradOut) : std::ranges::any_of(outputs, is_gradient);
}

Params Declaration::params_to_pass(const Problem& problem) const {
  Params passed = problem.params;
  for (const ParamSpec& spec : problem.variant->params) {
    const bool is_taken = arguments && contains(*arguments, spec.name) &&
                          (spec.goes_with.empty() || contains(*arguments, spec.goes_with));
    const bool is_named = is_taken || problem.given.is_set(spec.name);
    passed = spec.on_request && !is_named ? passed.without(spec.name) : passed;
  }
  return passed;
}

std::optional<std::string> Declaration::misfit(const Problem& example) const {
  const std::string& variant = example.variant->name;
  if (!variants.empty() && !contains(variants, variant)) {
    return fmt::format("it implements {}, not {}", join(variants), variant);
  }
  if (!arguments) {
    return std::nullopt;
  }
  if (auto unknown = unknown_argument(needs, example)) {
    return unknown;
  }
  if (auto partial = partial_spelling(*arguments, *example.variant)) {
    return partial;
  }
  for (const TensorSpec& spec : example.input_specs) {
    const bool is_weight = spec.role == TensorRole::weight;
    const TensorSchema* schema = example.variant->find_input(spec.name);
    const bool is_replaced =
        schema != nullptr && contains(replacements_in(*example.variant), schema->replaced_by);
    const bool taken = is_replaced || spec.name == kGradOut || contains(*arguments, spec.name) ||
                       (is_weight && contains(*arguments, "weights"));
    if (by_signature && !taken && (is_weight || !spec.optional)) {
      return fmt::format("{} needs the argument '{}', which it does not name", variant,
                         is_weight ? "weights" : spec.name);
    }
  }
  for (const ParamSpec& spec : example.variant->params) {
    if (spec.default_value.empty() && !contains(*arguments, spec.name) && !params.has(spec.name)) {
      return fmt::format("{0} needs the parameter '{1}'. Take it, or fix it with --param {1}=VALUE",
                         variant, spec.name);
    }
  }
  return std::nullopt;
}

std::optional<std::string> Declaration::unmet_need(const Problem& problem) const {
  for (const auto& [name, type] : types) {
    if (problem.find(name) != nullptr && problem.stored_type(name) != type) {
      return fmt::format("it takes '{}' only as {}", name, stored_name_of(type));
    }
  }
  for (const std::string& param : replacements_in(*problem.variant)) {
    if (!problem.given.is_set(param)) {
      return fmt::format("it needs {}, and the case has a tensor in its place", param);
    }
  }
  for (const ParamSpec& spec : problem.variant->params) {
    const bool fixed = params.has(spec.name);
    const bool taken = !arguments || contains(*arguments, spec.name);
    if (!spec.only_judges && (fixed || !taken) && !is_indifferent(problem, spec, params)) {
      return fmt::format("the case needs {}={}, and it {}", spec.name,
                         problem.params.text(spec.name),
                         fixed ? "is fixed to " + params.text(spec.name)
                               : "neither takes that nor has it fixed by --param");
    }
  }
  for (const TensorSpec& spec : problem.input_specs) {
    if (arguments && spec.optional && !contains(*arguments, spec.name) &&
        !(spec.role == TensorRole::weight && contains(*arguments, "weights"))) {
      return fmt::format("the case needs the tensor '{}', and it does not take that", spec.name);
    }
  }
  return std::nullopt;
}

Names Declaration::foreign_names(const Problem& example) const {
  const Names known = keywords_of(example);
  Names names = arguments.value_or(Names());
  std::ranges::copy(params.names(), std::back_inserter(names));
  std::erase_if(names,
                [&](const std::string& name) { return contains(known, split(name, '.')[0]); });
  return names;
}

void Declaration::require_known_names(const std::vector<Problem>& examples) const {
  Names known_params;
  Names known_dims;
  Names keywords;
  // The worker adds `out` to what a library declares.
  Names known_outputs = {kEveryGradient, "out"};
  bool all_have_examples = true;
  for (const std::string& name : variants) {
    const Variant& variant = find_variant(name);
    std::ranges::transform(variant.params, std::back_inserter(known_params), &ParamSpec::name);
    std::ranges::copy(variant.dim_names(), std::back_inserter(known_dims));
    const auto example = std::ranges::find(examples, &variant, &Problem::variant);
    if (example == examples.end()) {
      all_have_examples = false;
    } else {
      std::ranges::copy(keywords_of(*example), std::back_inserter(keywords));
      std::ranges::copy(outputs_of(*example), std::back_inserter(known_outputs));
    }
  }
  require_among("parameter", params.names(), known_params);
  DimRules::parse(dims).require_known(known_dims);
  if (all_have_examples) {
    require_among("argument", arguments.value_or(Names()), keywords);
    require_among("output", outputs, known_outputs);
  }
}

}  // namespace attncheck::adapters
