#include "properties/gate/plan.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.h"
#include "core/stored/names.h"
#include "core/stored/requests.h"
#include "properties/gate/coverage.h"
#include "properties/gate/specialties.h"
#include "properties/gate/variant_choice.h"
#include "properties/presentations/presentation_suite.h"
#include "properties/variants/softmax_mods.h"
#include "reports/coverage.h"

namespace attncheck {
namespace {

// The fixed parameters that this variant has, checked and in their canonical types.
Params params_for(const Variant& variant, const Params& fixed) {
  Params own = fixed;
  for (const std::string& name : fixed.names()) {
    own = variant.has_param(name) ? own : own.without(split(name, '.')[0]);
  }
  std::vector<ParamSpec> specs = variant.params;
  std::erase_if(specs, [&](const ParamSpec& spec) { return !own.has(spec.name); });
  return resolve_params(own, specs);
}

// What any candidate can be given.
std::optional<Names> common_arguments(const std::vector<Candidate>& candidates) {
  Names all;
  for (const Candidate& candidate : candidates) {
    const auto& arguments = candidate.implementation->traits().arguments;
    if (!arguments) {
      return std::nullopt;
    }
    all.insert(all.end(), arguments->begin(), arguments->end());
  }
  return all;
}

// What --without names, and for a user's program all later arguments that nobody has asked for.
Names ruled_out(const Variant& variant, const std::vector<Candidate>& candidates,
                const GateOptions& options) {
  const auto needs_requests = [](const Candidate& candidate) {
    return candidate.implementation->traits().needs_requests;
  };
  Names names = options.without;
  if (std::ranges::any_of(candidates, needs_requests)) {
    const Names implied = implied_arguments(variant, options.always, options.params);
    std::ranges::copy_if(
        variant.arguments_on_request(), std::back_inserter(names), [&](const std::string& name) {
          const bool is_implied = contains(implied, name) ||
                                  (name.ends_with("_descale") && options.params.has("descale"));
          return !contains(options.always, name) && !options.params.has(name) && !is_implied;
        });
  }
  return names;
}

// With what --always names, and the presentations that it or the candidates ask for.
Limits with_needs(const Variant& variant, const std::vector<Candidate>& candidates,
                  const Names& always, Limits limits) {
  Names asked;
  for (const Candidate& candidate : candidates) {
    const Traits& traits = candidate.implementation->traits();
    for (const std::string& name : always) {
      const Specialty* specialty = variant.find_specialty(name);
      if (specialty != nullptr && specialty->arguments.empty()) {
        continue;
      }
      const std::string& argument = specialty != nullptr ? specialty->arguments[0] : name;
      if (traits.arguments && !contains(*traits.arguments, argument) &&
          !limits.params.has(argument)) {
        refuse("--always {}: {} does not take it", name, traits.name);
      }
    }
    std::ranges::copy(traits.asks_for, std::back_inserter(asked));
  }
  for (const std::string& name : always) {
    limits.always.push_back(name);
    limits.needed.push_back(name);
  }
  Names markers = presentation_markers(variant);
  std::erase_if(markers, [&](const std::string& name) { return !contains(always, name); });
  if (markers.size() > 1) {
    refuse("--always: no case has both {}", join(markers, " and "));
  }
  return offering(variant, markers.empty() ? asked : markers, limits);
}

bool has_type(const Variant& variant, const Limits& limits, const GateOptions& options,
              DType dtype) {
  // No kernel with a quantized or a latent cache works in f64.
  if (dtype == DType::f64 && draws_storage(variant, limits) &&
      (options.dtypes.empty() || is_side_batch(limits))) {
    return false;
  }
  if (!options.dtypes.empty()) {
    return std::ranges::count(options.dtypes, dtype) > 0;
  }
  const auto first = options.types.find(variant.inputs[0].name);
  return first == options.types.end() || dtype == storage_for(first->second, options.types);
}

// Long double takes minutes over the longest sizes, which the other types try anyway.
Supplement for_type(Supplement supplement, DType dtype, const GateOptions& options) {
  if (dtype == DType::f64 && options.dtypes != std::vector{DType::f64}) {
    std::erase_if(supplement.sizes,
                  [](const NamedSize& named) { return named.size > kLongInTokens; });
  }
  return supplement;
}

// What the summary mentions if it was never judged.
std::vector<Topic> topics_of(const Supplement& supplement, const Variant& variant, Names optional,
                             const Limits& limits) {
  std::erase_if(optional, [&](const std::string& name) {
    return contains(presentation_tensors(variant), name) ? !contains(limits.offered, name)
                                                         : contains(limits.only_presented, name);
  });
  const Names undrawn = of_undrawn_specialties(variant, limits);
  std::erase_if(optional, [&](const std::string& name) { return contains(undrawn, name); });
  std::vector<Topic> topics;
  topics.reserve(supplement.sizes.size());
  for (const NamedSize& named : supplement.sizes) {
    topics.push_back({topic::kSize, fmt::format("{}={}", named.dim, named.size), named.required,
                      named.obstacle});
  }
  for (const std::string& name : optional) {
    if (!limits.params.has(name) && !limits.menus.contains(name) &&
        !contains(limits.without, name)) {
      topics.push_back({topic::kFeature, name});
    }
  }
  for (const Recipe& extra : supplement.extras) {
    const size_t before = topics.size();
    for (const Preference& preference : extra.probe.preferred) {
      if (preference.edge) {
        topics.push_back({topic::kEdge, name_of(*preference.edge)});
      }
    }
    if (topics.size() == before) {
      topics.push_back({topic::kProbe, extra.probe.name});
    }
  }
  return topics;
}

}  // namespace

Plan::Plan(const std::vector<Candidate>& candidates, const GateOptions& options) {
  const std::vector<const Variant*> variants = variants_to_check(candidates, options);
  for (const Property& property : all_properties()) {
    const auto needs_it = [&](const Candidate& one) {
      return contains(one.required, property.name);
    };
    if (property.is_promise && std::ranges::any_of(candidates, needs_it)) {
      promises_.push_back(property.name);
    }
  }
  has_quantizer_ = std::ranges::any_of(
      candidates, [](const Candidate& one) { return one.contract.quantization().any(); });
  for (const Variant* variant : variants) {
    Limits limits{options.dims, params_for(*variant, options.params), common_arguments(candidates),
                  options.large, ruled_out(*variant, candidates, options)};
    limits.types = options.types;
    limits.params = with_type_params(*variant, options.types, limits.params);
    for (const TensorSchema& input : variant->inputs) {
      if (contains(options.always, input.replaced_by)) {
        limits.params = limits.params.without(type_param_of(input.name));
      }
    }
    limits = options.model ? narrowed_to(*options.model, *variant, limits) : limits;
    limits.dims = suites::within_mods(limits.dims, limits.params);
    limits = with_specialties(*variant, candidates, options.always, limits);
    const Limits forward = with_needs(*variant, candidates, options.always, limits);
    const auto is_needed = [&](const std::string& name) { return contains(options.always, name); };
    const bool has_plain_form = std::ranges::none_of(forward.offered, is_needed);
    const Limits plain =
        has_plain_form ? with_needs(*variant, {}, options.always, limits) : forward;
    // Each form takes other paths through a kernel, and so gets all the cases.
    if (has_plain_form) {
      add_batches(*variant, candidates, plain, options, /*gradients=*/false);
    }
    if (!forward.offered.empty()) {
      add_batches(*variant, candidates, forward, options, /*gradients=*/false);
    }
    const auto differentiates = [&](const Candidate& candidate) {
      return contains(candidate.implementation->traits().differentiates, variant->name);
    };
    // No presentation has a backward pass.
    if (has_plain_form && !variant->is_exact && std::ranges::any_of(candidates, differentiates)) {
      add_batches(*variant, candidates, plain, options, /*gradients=*/true);
    }
  }
}

void Plan::add_batches(const Variant& variant, const std::vector<Candidate>& candidates,
                       const Limits& limits, const GateOptions& options, bool gradients) {
  for (const Limits& own : by_batch(variant, candidates, limits, gradients)) {
    add_batches_within(variant, own, options, gradients);
  }
}

void Plan::add_batches_within(const Variant& variant, const Limits& limits,
                              const GateOptions& options, bool gradients) {
  const uint64_t seed = is_side_batch(limits) ? mix(options.seed, "specialties") : options.seed;
  const auto schedule_of = [&](const Names& named) {
    return Schedule(variant, named, limits.params, seed, gradients, limits.offered);
  };
  // The properties of --large have batches of their own.
  Names usual = options.properties;
  std::erase_if(usual, [](const std::string& name) { return find_property(name).large_cases > 0; });
  if ((options.properties.empty() || !usual.empty()) && !schedule_of(usual).empty()) {
    add_usual_batches(schedule_of(usual), limits, options);
    if (has_quantizer_ && !gradients && !is_side_batch(limits)) {
      add_quantizers_batches(schedule_of(usual), limits, options);
    }
  }
  for (const Property& property : all_properties()) {
    const bool wanted =
        options.properties.empty() ? options.large : contains(options.properties, property.name);
    if (property.large_cases == 0 || !wanted || !property.applies_to(variant)) {
      continue;
    }
    const Schedule schedule = schedule_of({property.name});
    const int64_t count =
        std::min(property.large_cases, schedule.share_of(options.cases.value_or(INT32_MAX)));
    for (const DType dtype : kFloatTypes) {
      if (has_type(variant, limits, options, dtype)) {
        add_batch(CaseList(schedule, dtype, {}, count), schedule, dtype, limits, {});
      }
    }
  }
}

void Plan::add_usual_batches(const Schedule& schedule, const Limits& limits,
                             const GateOptions& options) {
  // Refuses at once limits that nothing fits.
  const Problem example = generate_first_fit(schedule.recipe(DType::f32, 0), limits).problem;
  const Names optional = optional_arguments(example);
  const Supplement supplement{extras_for(schedule, limits, optional),
                              named_sizes(schedule.variant(), limits, schedule.has_gradients()),
                              promises_, is_side_batch(limits)};
  const auto cases =
      options.cases ? std::optional(schedule.share_of(*options.cases)) : std::nullopt;
  for (const DType dtype : kFloatTypes) {
    if (has_type(schedule.variant(), limits, options, dtype)) {
      const auto first = options.types.find(schedule.variant().inputs[0].name);
      const DType storage =
          first == options.types.end() ? dtype : storage_for(first->second, options.types);
      std::vector<Topic> topics = topics_of(supplement, schedule.variant(), optional, limits);
      topics.push_back({topic::kType, name_of(storage), /*named=*/!options.dtypes.empty()});
      add_batch(CaseList(schedule, dtype, for_type(supplement, dtype, options), cases), schedule,
                dtype, limits, topics);
    }
  }
}

void Plan::add_quantizers_batches(const Schedule& schedule, Limits limits,
                                  const GateOptions& options) {
  limits.for_quantizers = true;
  const Names optional = optional_arguments_of(schedule.variant());
  const Supplement supplement{.extras = extras_for(schedule, limits, optional),
                              .has_only_extras = true};
  for (const DType dtype : kFloatTypes) {
    if (has_type(schedule.variant(), limits, options, dtype) && !supplement.extras.empty()) {
      add_batch(CaseList(schedule, dtype, supplement, options.cases), schedule, dtype, limits,
                topics_of(supplement, schedule.variant(), {}, limits));
    }
  }
}

void Plan::add_batch(const CaseList& cases, const Schedule& schedule, DType dtype,
                     const Limits& limits, std::vector<Topic> topics) {
  batches_.push_back({cases, &schedule.variant(), dtype, limits, size_, cases.size(),
                      schedule.has_gradients(), std::move(topics)});
  size_ += cases.size();
}

const Batch& Plan::batch_of(int64_t number) const {
  return *std::ranges::find_if(
      batches_, [&](const Batch& batch) { return number < batch.first + batch.count; });
}

Recipe Plan::recipe(int64_t number) const {
  const Batch& batch = batch_of(number);
  return batch.cases.recipe(number - batch.first);
}

Generated Plan::generate(int64_t number) const {
  const Batch& batch = batch_of(number);
  const Recipe wanted = recipe(number);
  try {
    return generate_first_fit(wanted, batch.limits);
  } catch (const InputError&) {
    if (!wanted.named_size) {
      throw;
    }
  }
  const auto& [dim, size] = *wanted.named_size;
  Recipe least = least_recipe_for(dim, size, *batch.variant, batch.gradients);
  least.dtype = batch.dtype;
  return generate_first_fit(least, batch.limits);
}

bool takes(const Candidate& candidate, const Batch& batch) {
  const Traits& traits = candidate.implementation->traits();
  const Names& offered = batch.limits.offered;
  const auto is_asked_for = [&](const std::string& name) {
    return contains(traits.asks_for, name);
  };
  const bool takes_its_form =
      offered.empty() ? !candidate.presented_only : std::ranges::any_of(offered, is_asked_for);
  const bool takes_its_features =
      is_side_batch(batch.limits)
          ? std::ranges::all_of(batch.limits.specialties, is_asked_for)
          : !candidate.specialties_only || !batch.limits.specialties.empty();
  const bool quantizes = candidate.contract.quantization().any() &&
                         !suite_for(batch.variant->name).for_quantizers.empty();
  // No gradient has a budget under a contract that quantizes.
  const bool suits_its_contract = batch.limits.for_quantizers ? quantizes
                                                              : !candidate.quantizers_cases_only &&
                                                                    !(quantizes && batch.gradients);
  return takes_its_form && takes_its_features && suits_its_contract &&
         contains(batch.gradients ? traits.differentiates : traits.variants, batch.variant->name) &&
         (batch.gradients || !candidate.gradients_only) &&
         (candidate.dtypes.empty() || std::ranges::count(candidate.dtypes, batch.dtype) > 0);
}

}  // namespace attncheck
