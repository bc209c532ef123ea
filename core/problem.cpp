#include "core/problem.h"

#include <algorithm>
#include <cmath>

#include "core/binder.h"
#include "core/error.h"
#include "core/presentations/presentation.h"
#include "core/stored/names.h"
#include "core/stored/stored.h"

namespace attncheck {
namespace {

const TensorSpec& spec_named(const std::vector<TensorSpec>& specs, std::string_view name) {
  for (const TensorSpec& spec : specs) {
    if (spec.name == name) {
      return spec;
    }
  }
  throw std::logic_error(fmt::format("no tensor '{}'", name));
}

Tensor rounded_input(const TensorSpec& spec, const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) {
    return tensor;
  }
  const auto overflows = [&](double value) {
    // An additive mask's most negative number still hides its key as -inf.
    const bool hides_key = spec.broadcasts && value < 0;
    return std::isfinite(value) && std::isinf(round_to(dtype, value)) && !hides_key;
  };
  if (const auto index = find_element(tensor, overflows)) {
    refuse("out of range: {}{} = {:g} overflows {}", spec.name, to_string(*index),
           tensor.at(*index), name_of(dtype));
  }
  return tensor.cast(dtype);
}

Problem bind_plain(const Variant& variant, const Case& rows) {
  const Case unchecked = decode(variant, rows);
  Binder binder(variant, unchecked);
  variant.declare(binder);
  Problem problem = binder.finish();
  // Also those that this case could not have, so that a kernel which names one is still called.
  for (const TensorSchema& input : variant.inputs) {
    if (!problem.inputs.contains(input.name) && !contains(problem.absent, input.name)) {
      problem.absent.push_back(input.name);
    }
  }
  problem.example = unchecked.example;
  return problem;
}

Case with_own_descales(Case spread, const Case& given) {
  for (const std::string& name : storable_inputs(find_variant(given.variant))) {
    if (given.inputs.contains(descale_of(name))) {
      spread.inputs[descale_of(name)] = given.inputs.at(descale_of(name));
    }
  }
  return spread;
}

Problem bind_any_form(const Variant& variant, const Case& given) {
  const Case unchecked = spread_descales(variant, given);
  for (const std::string& name : presentation_tensors(variant)) {
    if (!unchecked.inputs.contains(name)) {
      continue;
    }
    const auto [presentation, spelling] = chosen_by(variant, name);
    if (presentation == nullptr) {
      refuse("tensor '{}' needs {}", name, join(presentation_markers(variant), " or "));
    }
    Problem plain = bind_plain(variant, presentation->read(unchecked));
    const Problem presented = presentation->describe(with_own_descales(unchecked, given), plain);
    plain.example =
        std::make_shared<Example>(Example{presentation, spelling, presented, plain.inputs});
    return plain;
  }
  return bind_plain(variant, unchecked);
}

}  // namespace

std::optional<int> TensorSpec::axis_of(std::string_view dim) const {
  const auto found = std::find(axes.begin(), axes.end(), dim);
  return found == axes.end() ? std::nullopt : std::optional<int>(found - axes.begin());
}

const Tensor& Problem::input(std::string_view name) const {
  const Tensor* tensor = find(name);
  if (tensor == nullptr) {
    throw std::logic_error(fmt::format("no input '{}'", name));
  }
  return *tensor;
}

const Tensor* Problem::find(std::string_view name) const {
  const auto found = inputs.find(name);
  return found == inputs.end() ? nullptr : &found->second;
}

DType Problem::stored_type(std::string_view name) const {
  if (name == "v" && given.is_set(kValueDim)) {
    return stored_type("k");
  }
  const auto named = type_named_for(name, given);
  return named ? *named : input(name).dtype();
}

int64_t Problem::dim(std::string_view name) const {
  const auto found = dims.find(name);
  if (found == dims.end()) {
    throw std::out_of_range(fmt::format("no dimension '{}'", name));
  }
  return found->second;
}

Origin Problem::origin(std::string_view dim_name) const {
  const auto found = origins.find(dim_name);
  return found == origins.end() ? Origin{0, dim(dim_name)} : found->second;
}

int64_t Problem::first_along(std::string_view axis) const {
  const auto found = origins.find(axis);
  return found == origins.end() ? 0 : found->second.first;
}

const TensorSpec& Problem::input_spec(std::string_view name) const {
  return spec_named(input_specs, name);
}

const TensorSpec& Problem::output_spec(std::string_view name) const {
  return spec_named(output_specs, name);
}

Problem Problem::forward() const {
  Problem result = *this;
  result.inputs.erase(kGradOut);
  std::erase_if(result.input_specs, [](const TensorSpec& spec) { return spec.name == kGradOut; });
  std::erase_if(result.output_specs, [](const TensorSpec& spec) { return is_gradient(spec.name); });
  return result;
}

Case Problem::to_case() const {
  return {.variant = variant->name,
          .params = given,
          .inputs = inputs,
          .example = example,
          .output_types = output_types};
}

TensorMap Problem::allocate_outputs() const {
  TensorMap outputs;
  for (const TensorSpec& spec : output_specs) {
    outputs[spec.name] = Tensor::zeros(spec.dtype, spec.shape);
  }
  return outputs;
}

std::string Problem::describe_dims() const {
  Names items;
  for (const std::string& name : variant->dim_names()) {
    if (dims.contains(name)) {
      items.push_back(fmt::format("{}={}", name, dim(name)));
    }
  }
  return join(items, " ");
}

Problem validate(const Case& unchecked) {
  const Variant& variant = find_variant(unchecked.variant);
  try {
    return bind_any_form(variant, unchecked);
  } catch (const InputError& error) {
    refuse("{}: {}", variant.name, error.what());
  }
}

DType storage_for(DType first_input, const TypesByName& output_types) {
  if (!is_quantized(first_input)) {
    return first_input;
  }
  const auto out = output_types.find("out");
  return out != output_types.end() && out->second == DType::f16 ? DType::f16 : DType::bf16;
}

Problem with_types(const Problem& problem, const TypeRequest& request) {
  Case rounded = problem.to_case();
  Names floating;
  for (const TensorSpec& spec : problem.input_specs) {
    if (is_float(spec.dtype) || is_quantized(spec.dtype)) {
      floating.push_back(spec.name);
    }
    // A stored tensor keeps its codes, and so does a `v` that is a part of one.
    const bool has_codes =
        spec.role == TensorRole::scale || problem.stored_type(spec.name) != spec.dtype;
    if (!is_float(spec.dtype) || has_codes) {
      continue;
    }
    DType dtype = spec.dtype;
    if (request.by_name.contains(spec.name)) {
      dtype = request.by_name.at(spec.name);
    } else if (request.storage) {
      dtype = spec.role == TensorRole::wide ? accumulator_type(*request.storage) : *request.storage;
    }
    rounded.inputs[spec.name] = rounded_input(spec, problem.input(spec.name), dtype);
  }
  for (const TensorSpec& spec : problem.output_specs) {
    floating.push_back(spec.name);
    if (request.by_name.contains(spec.name) && !problem.variant->updates_in_place(spec.name)) {
      rounded.output_types[spec.name] = request.by_name.at(spec.name);
    }
  }
  for (const auto& [name, dtype] : request.by_name) {
    if (!contains(floating, name)) {
      refuse_unknown("floating tensor", name, floating);
    }
  }
  return validate(rounded);
}

}  // namespace attncheck
