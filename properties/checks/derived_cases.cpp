#include "properties/checks/derived_cases.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/key_selection.h"
#include "core/slicing.h"
#include "core/weighting.h"

namespace attncheck {
namespace {

bool holds_offsets(const TensorSpec& spec) {
  return spec.axis_of("N+1").has_value();
}

// Backwards, which keeps rows whole, and halved, which changes even a single number.
// The keys of a list have to stay distinct, and are not halved.
Tensor other_contents(const TensorSpec& spec, const Tensor& tensor, bool lists_keys) {
  std::vector<double> values = tensor.values();
  const double total = values.empty() ? 0 : values.back();
  // Scales stay with the rows that have to share them.
  if (spec.role != TensorRole::scale) {
    std::ranges::reverse(values);
  }
  for (double& value : values) {
    if (holds_offsets(spec)) {
      value = total - value;
    } else if (spec.role == TensorRole::index) {
      value = lists_keys ? value : std::floor(value / 2);
    } else if (spec.role != TensorRole::mask) {
      value /= 2;
    }
  }
  return Tensor::from_values(tensor.dtype(), tensor.shape(), values);
}

}  // namespace

std::optional<Problem> if_allowed(const Case& changed, const Limits& limits) try {
  Problem problem = validate(changed);
  return limits.objection(problem) ? std::nullopt : std::optional(std::move(problem));
} catch (const InputError&) {
  return std::nullopt;
}

Problem with_new_contents(const Problem& problem, const Limits& limits,
                          const std::function<bool(const TensorSpec&)>& chosen) {
  Problem values_only = problem;
  Case all = problem.to_case();
  const Names lists = problem.variant->inputs_that_are(TensorTrait::lists_keys);
  for (const TensorSpec& spec : problem.input_specs) {
    // A dropout pattern goes with its seed, which stays.
    if (chosen(spec) && !(spec.name == kKeep && problem.given.has(kDropoutSeed))) {
      all.inputs[spec.name] =
          other_contents(spec, problem.input(spec.name), contains(lists, spec.name));
    }
    if (spec.role != TensorRole::index) {
      values_only.inputs[spec.name] = all.inputs.at(spec.name);
    }
  }
  fit_selection(all);
  // Other lengths may need a parameter that the case lacks.
  return if_allowed(all, limits).value_or(values_only);
}

std::optional<Problem> cut_to(const Problem& problem, const Names& dims, int64_t size,
                              const Limits& limits) {
  Case smaller = problem.to_case();
  bool cuts = false;
  for (const std::string& dim : dims) {
    if (!problem.dims.contains(dim) || problem.dim(dim) <= size) {
      continue;
    }
    cuts = true;
    slice_inputs(problem, dim, {0, size}, smaller.inputs);
    if (dim == "L" && problem.dims.contains("P")) {
      slice_inputs(problem, "P+L", {0, problem.dim("P") + size}, smaller.inputs);
    }
  }
  if (const Tensor* lengths = problem.find("kv_len")) {
    std::vector<double> counts = smaller.inputs.at("kv_len").values();
    for (double& count : counts) {
      count = std::min<double>(count, smaller.inputs.at("k").dim(2));
    }
    smaller.inputs["kv_len"] = Tensor::from_values(lengths->dtype(), {std::ssize(counts)}, counts);
  }
  if (problem.find("cu_seqlens") == nullptr) {
    fit_selection(smaller);
  }
  const auto cut = cuts ? if_allowed(smaller, limits) : std::nullopt;
  // A dimension that no axis is named after stays as it was.
  return cut && cut->dims != problem.dims ? cut : std::nullopt;
}

}  // namespace attncheck
