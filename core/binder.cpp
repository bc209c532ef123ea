#include "core/binder.h"

#include <algorithm>
#include <cctype>
#include <stdexcept>

#include "core/error.h"
#include "core/presentations/page_table.h"
#include "core/stored/names.h"

namespace attncheck {
namespace {

const TensorSchema& stated(const TensorSchema* schema, const std::string& name) {
  if (schema == nullptr) {
    throw std::logic_error(fmt::format("the variant's inputs and outputs lack '{}'", name));
  }
  return *schema;
}

bool is_literal(const std::string& dim) {
  return std::isdigit(static_cast<unsigned char>(dim[0])) != 0;
}

Tensor as_mask(const std::string& name, const Tensor& tensor) {
  if (tensor.dtype() == DType::boolean) {
    return tensor;
  }
  if (const auto index = find_element(tensor, [](double x) { return x != 0 && x != 1; })) {
    refuse(
        "tensor '{}': expected only 0 and 1, found {:g} at {}. If this is an additive mask, "
        "pass it to softmax as `bias`",
        name, tensor.at(*index), to_string(*index));
  }
  return tensor.cast(DType::boolean);
}

Tensor as_index(const std::string& name, const Tensor& tensor, bool may_be_negative) {
  if (!is_integer(tensor.dtype())) {
    refuse("tensor '{}': expected integers, found {}", name, name_of(tensor.dtype()));
  }
  // Past 2^53 a double no longer holds every integer.
  const auto is_bad = [&](double x) { return (x < 0 && !may_be_negative) || x >= 0x1p53; };
  if (const auto index = find_element(tensor, is_bad)) {
    refuse("tensor '{}': expected values that are {}below 2^53, found {} at {}", name,
           may_be_negative ? "" : "not negative and ", tensor.at(*index), to_string(*index));
  }
  return tensor.cast(DType::i64);
}

Tensor in_role(const Variant& variant, const std::string& name, const Tensor& tensor,
               TensorRole role) {
  if (role == TensorRole::mask) {
    return as_mask(name, tensor);
  }
  if (contains(variant.inputs_that_are(TensorTrait::lists_keys), name)) {
    return as_int32(as_index(name, tensor, /*may_be_negative=*/true));
  }
  if (role == TensorRole::index) {
    return as_index(name, tensor,
                    contains(variant.inputs_that_are(TensorTrait::may_be_negative), name));
  }
  const bool may_have_codes = contains(variant.inputs_that_are(TensorTrait::may_have_8_bits), name);
  if (!is_float(tensor.dtype()) && !(may_have_codes && is_quantized(tensor.dtype()))) {
    refuse("tensor '{}': expected f64, f32, f16 or bf16, found {}", name, name_of(tensor.dtype()));
  }
  return role == TensorRole::scale ? tensor.cast(DType::f32) : tensor;
}

// An empty tensor takes no room in a file, so nothing else bounds the loops over its other axes.
void require_few_empty_items(const TensorSpec& output) {
  // A loop over this many takes about a second.
  constexpr double kMostEmptyItems = 1 << 20;
  double items = 1;
  double most = 0;
  for (const int64_t size : output.shape) {
    items *= static_cast<double>(size);
    most = std::max({most, items, static_cast<double>(size)});
  }
  if (items == 0 && most > kMostEmptyItems) {
    refuse("output '{}' {} is empty, and its other sizes are past the limit of {} for that",
           output.name, to_string(output.shape), kMostEmptyItems);
  }
}

}  // namespace

Binder::Binder(const Variant& variant, const Case& unchecked) : unchecked_(unchecked) {
  problem_.variant = &variant;
  problem_.given = unchecked.params;
  problem_.params = resolve_params(unchecked.params, variant.params);
  for (const Dimension& dimension : variant.dims) {
    if (dimension.may_be_empty()) {
      allow_empty(dimension.name);
    }
  }
}

const Tensor& Binder::peek(const std::string& name) const {
  const auto found = unchecked_.inputs.find(name);
  if (found != unchecked_.inputs.end()) {
    return found->second;
  }
  Names others;
  for (const auto& [other, tensor] : unchecked_.inputs) {
    if (!contains(declared_, other)) {
      others.push_back(other);
    }
  }
  const auto nearest = nearest_name(name, others);
  refuse("tensor '{}' is missing{}. Other tensors found: {}", name,
         nearest ? fmt::format(" (the nearest name is '{}')", *nearest) : "",
         others.empty() ? "none" : join(others));
}

const TensorSchema& Binder::input_schema(const std::string& name) const {
  return stated(problem_.variant->find_input(name), name);
}

const TensorSchema& Binder::output_schema(const std::string& name) const {
  return stated(problem_.variant->find_output(name), name);
}

bool Binder::offered(const std::string& name) {
  declared_.push_back(name);
  return unchecked_.inputs.contains(name);
}

std::string Binder::describe(const Names& axes) const {
  Names parts;
  for (const std::string& axis : axes) {
    parts.push_back(problem_.dims.contains(axis) ? fmt::format("{}={}", axis, dim(axis)) : axis);
  }
  return "[" + join(parts, ",") + "]";
}

const Tensor& Binder::accept(const std::string& name, const Names& axes, TensorRole role,
                             bool broadcasts) {
  const Tensor tensor = in_role(*problem_.variant, name, peek(name), role);
  if (problem_.inputs.empty()) {
    problem_.storage = storage_for(type_named_for(name, params()).value_or(tensor.dtype()),
                                   unchecked_.output_types);
  }
  problem_.input_specs.push_back(
      {name, role, axes, tensor.shape(), tensor.dtype(), broadcasts, /*optional=*/broadcasts});
  return problem_.inputs[name] = tensor;
}

const Tensor& Binder::bind(const std::string& name, const Names& axes, TensorRole role) {
  declared_.push_back(name);
  const Shape& shape = peek(name).shape();
  auto dims = problem_.dims;
  bool fits = shape.size() == axes.size();
  for (size_t i = 0; fits && i < axes.size(); ++i) {
    const bool known_empty = dims.contains(axes[i]) && dims.at(axes[i]) == 0;
    if (shape[i] == 0 && !contains(may_be_empty_, axes[i]) && !known_empty) {
      refuse("tensor '{}': expected shape {} with {} at least 1, found {}", name, describe(axes),
             axes[i], to_string(shape));
    }
    const int64_t expected =
        is_literal(axes[i]) ? std::stoll(axes[i]) : dims.emplace(axes[i], shape[i]).first->second;
    fits = shape[i] == expected;
  }
  if (!fits) {
    refuse("tensor '{}': expected shape {}, found {}", name, describe(axes), to_string(shape));
  }
  problem_.dims = std::move(dims);
  return accept(name, axes, role, /*broadcasts=*/false);
}

const Tensor* Binder::bind_optional(const std::string& name, const Names& axes, TensorRole role) {
  if (!unchecked_.inputs.contains(name)) {
    declared_.push_back(name);
    return nullptr;
  }
  const Tensor& tensor = bind(name, axes, role);
  problem_.input_specs.back().optional = true;
  return &tensor;
}

const Tensor& Binder::input(const std::string& name) {
  return input(name, input_schema(name).axes);
}

const Tensor& Binder::input(const std::string& name, const Names& axes) {
  return bind(name, axes, input_schema(name).role);
}

const Tensor* Binder::optional(const std::string& name) {
  return optional(name, input_schema(name).axes);
}

const Tensor* Binder::optional(const std::string& name, const Names& axes) {
  return bind_optional(name, axes, input_schema(name).role);
}

const Tensor& Binder::weight(const std::string& name, const Names& axes) {
  return bind(name, axes, TensorRole::weight);
}

void Binder::optional_constant(const std::string& name, const Names& axes) {
  if (bind_optional(name, axes, TensorRole::weight) != nullptr) {
    problem_.input_specs.back().constant = true;
  }
}

const Tensor* Binder::optional_broadcast(const std::string& name) {
  return optional_broadcast(name, input_schema(name).axes);
}

const Tensor* Binder::optional_broadcast(const std::string& name, const Names& axes) {
  const TensorSchema& schema = input_schema(name);
  if (!offered(name)) {
    return nullptr;
  }
  const Shape& shape = peek(name).shape();
  const auto fits = [&](int64_t size, const std::string& axis) {
    return size == 1 || size == dim(axis);
  };
  if (shape.size() > axes.size() ||
      !std::equal(shape.rbegin(), shape.rend(), axes.rbegin(), fits)) {
    refuse("tensor '{}': expected a shape that broadcasts to {}, found {}", name, describe(axes),
           to_string(shape));
  }
  return &accept(name, Names(axes.end() - std::ssize(shape), axes.end()), schema.role,
                 /*broadcasts=*/true);
}

void Binder::ignore_prefix(const std::string& prefix) {
  ignored_prefixes_.push_back(prefix);
}

void Binder::output(const std::string& name) {
  output(name, output_schema(name).axes);
}

void Binder::output(const std::string& name, const Names& axes) {
  const TensorSchema& schema = output_schema(name);
  Shape shape;
  for (const std::string& axis : axes) {
    shape.push_back(dim(axis));
  }
  try {
    element_count(shape);
  } catch (const InputError& error) {
    refuse("output '{}': {}", name, error.what());
  }
  DType dtype = problem_.storage;
  if (problem_.variant->updates_in_place(name)) {
    dtype = problem_.input(name).dtype();
  } else if (schema.role == TensorRole::wide) {
    dtype = accumulator_type(dtype);
  }
  problem_.output_specs.push_back({name, schema.role, axes, shape, dtype});
}

void Binder::require_divides(const std::string& divisor, const std::string& multiple) const {
  if (dim(multiple) % dim(divisor) != 0) {
    refuse("{}={} does not divide {}={}", divisor, dim(divisor), multiple, dim(multiple));
  }
}

void Binder::declare_gradients() {
  if (problem_.variant->is_exact || !offered(kGradOut)) {
    return;
  }
  const Names constants = problem_.variant->inputs_that_are(TensorTrait::constant);
  for (const TensorSpec& spec : problem_.input_specs) {
    if (is_float(spec.dtype) && !spec.constant && !contains(constants, spec.name)) {
      TensorSpec& gradient = problem_.output_specs.emplace_back(spec);
      gradient.name = gradient_of(spec.name);
      gradient.optional = false;
    }
  }
  bind(kGradOut, Names(problem_.output_specs[0].axes), TensorRole::activation);
}

Problem Binder::finish() {
  require_few_empty_items(problem_.output_specs[0]);
  declare_gradients();
  problem_.output_types = unchecked_.output_types;
  for (TensorSpec& spec : problem_.output_specs) {
    const auto named = problem_.output_types.find(spec.name);
    spec.dtype = named != problem_.output_types.end() ? named->second : spec.dtype;
  }
  for (const auto& entry : unchecked_.inputs) {
    const std::string& name = entry.first;
    const auto is_prefix = [&](const std::string& prefix) { return name.starts_with(prefix); };
    if (!contains(declared_, name) &&
        std::none_of(ignored_prefixes_.begin(), ignored_prefixes_.end(), is_prefix)) {
      refuse_unknown("or unused tensor", name, declared_);
    }
  }
  std::ranges::copy_if(declared_, std::back_inserter(problem_.absent),
                       [&](const std::string& name) { return !problem_.inputs.contains(name); });
  return std::move(problem_);
}

}  // namespace attncheck
