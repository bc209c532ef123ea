#include "properties/gate/plan.h"

#include <algorithm>

#include "core/error.h"

namespace attncheck {
namespace {

using Variants = std::vector<const Variant*>;

Variants selected_variants(const std::vector<Candidate>& candidates, const GateOptions& options) {
  for (const std::string& name : options.variants) {
    find_variant(name);
  }
  Variants variants;
  for (const Variant& variant : all_variants()) {
    const auto has_it = [&](const Candidate& candidate) {
      return contains(candidate.implementation->traits().variants, variant.name);
    };
    if (options.variants.empty() ? std::ranges::any_of(candidates, has_it)
                                 : contains(options.variants, variant.name)) {
      variants.push_back(&variant);
    }
  }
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
    std::ranges::copy_if(variant->dims, std::back_inserter(dims),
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

}  // namespace

Plan::Plan(const std::vector<Candidate>& candidates, const GateOptions& options) {
  const Variants variants = selected_variants(candidates, options);
  require_known_names(variants, options);
  for (const Variant* variant : variants) {
    const Limits limits{options.dims, params_for(*variant, options.params),
                        common_arguments(candidates), options.large};
    add_batches(*variant, limits, options, /*gradients=*/false);
    const auto differentiates = [&](const Candidate& candidate) {
      return contains(candidate.implementation->traits().differentiates, variant->name);
    };
    if (std::ranges::any_of(candidates, differentiates)) {
      add_batches(*variant, limits, options, /*gradients=*/true);
    }
  }
}

void Plan::add_batches(const Variant& variant, const Limits& limits, const GateOptions& options,
                       bool gradients) {
  const auto add = [&](const Names& named, int64_t most) {
    const Schedule schedule(variant, named, limits.params, options.seed, gradients);
    if (schedule.empty()) {
      return;
    }
    // Refuses at once limits that nothing fits.
    generate_first_fit(schedule.recipe(DType::f32, 0), limits);
    for (const DType dtype : kFloatTypes) {
      if (options.dtypes.empty() || std::ranges::count(options.dtypes, dtype) > 0) {
        const int64_t count = std::min(most, options.cases ? schedule.share_of(*options.cases)
                                                           : schedule.default_cases(dtype));
        batches_.push_back({schedule, &variant, dtype, limits, size_, count, gradients});
        size_ += count;
      }
    }
  };
  // The properties of --large have batches of their own, so the flag changes no other case.
  Names usual = options.properties;
  std::erase_if(usual, [](const std::string& name) { return find_property(name).large_cases > 0; });
  if (options.properties.empty() || !usual.empty()) {
    add(usual, INT64_MAX);
  }
  for (const Property& property : all_properties()) {
    const bool wanted =
        options.properties.empty() ? options.large : contains(options.properties, property.name);
    if (property.large_cases > 0 && wanted) {
      add({property.name}, property.large_cases);
    }
  }
}

const Batch& Plan::batch_of(int64_t number) const {
  return *std::ranges::find_if(
      batches_, [&](const Batch& batch) { return number < batch.first + batch.count; });
}

Generated Plan::generate(int64_t number) const {
  const Batch& batch = batch_of(number);
  return generate_first_fit(batch.schedule.recipe(batch.dtype, number - batch.first), batch.limits);
}

bool takes(const Candidate& candidate, const Batch& batch) {
  const Traits& traits = candidate.implementation->traits();
  return contains(batch.gradients ? traits.differentiates : traits.variants, batch.variant->name) &&
         (batch.gradients || !candidate.gradients_only) &&
         (candidate.dtypes.empty() || std::ranges::count(candidate.dtypes, batch.dtype) > 0);
}

}  // namespace attncheck
