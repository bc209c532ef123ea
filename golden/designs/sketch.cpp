#include "golden/designs/sketch.h"

#include <algorithm>

#include "core/error.h"
#include "core/hash.h"
#include "golden/answers.h"

namespace attncheck::golden {
namespace {

// A suite is held in memory until it is whole. This keeps a vector under about 25 MB.
constexpr int64_t kMostElements = 1 << 20;

DType dtype_for(TensorRole role, DType storage) {
  switch (role) {
    case TensorRole::mask:
      return DType::boolean;
    case TensorRole::index:
      return DType::i64;
    case TensorRole::wide:
      return accumulator_type(storage);
    default:
      return storage;
  }
}

Params params_in(const Variant& variant, const std::string& setup) {
  Names items = split(setup, ' ');
  std::erase_if(items, [&](const std::string& item) {
    return !variant.has_param(item.substr(0, item.find_first_of(".=")));
  });
  return Params::from_assignments(items);
}

}  // namespace

Sketch::Sketch(const Family& family, const Design& design, DType dtype, uint64_t seed,
               const DimRules& rules, const Params& fixed)
    : design_(design),
      dtype_(dtype),
      seed_(mix(mix(mix(0, seed), family.variant), design.name)),
      rules_(rules),
      fixed_(fixed),
      case_{.variant = family.variant} {
  const Variant& variant = find_variant(family.variant);
  const Params own = params_in(variant, design.setup);
  for (const std::string& name : fixed.conflicts(own)) {
    refuse("it is about {}={}, which --param rules out", name, own.text(name));
  }
  case_.params = params_in(variant, family.usual_params).merged(own).merged(fixed);
  params_ = resolve_params(case_.params, variant.params);
  for (const std::string& item : split(design.setup, ' ')) {
    const Names sides = split(item, '=');
    if (!item.empty() && !own.has(sides[0])) {
      wanted_[sides[0]] = parse_count(sides.at(1)).value();
    }
  }
}

void Sketch::set(const std::string& param, int64_t value) {
  if (fixed_.has(param) && fixed_.integer(param) != value) {
    refuse("it is about {}={}, which --param rules out", param, value);
  }
  case_.params = case_.params.with_integer(param, value);
}

bool Sketch::allows(const std::string& dim, int64_t size) const {
  return rules_.allows(dim, size, sizes_);
}

int64_t Sketch::settle(const std::string& dim, int64_t usual, const Fits& fits) {
  const int64_t wanted = has_size_for(dim) ? wanted_.at(dim) : usual;
  // Upward first, since most faults need a size past some limit. Far enough for any step in use.
  constexpr int64_t kReach = 1024;
  Shape candidates;
  for (int64_t size = wanted; size <= wanted + kReach; ++size) {
    candidates.push_back(size);
  }
  for (int64_t size = wanted - 1; size > 0; --size) {
    candidates.push_back(size);
  }
  const Shape named = rules_.landmarks(dim);
  candidates.insert(candidates.end(), named.begin(), named.end());
  for (const int64_t size : candidates) {
    if (allows(dim, size) && (!fits || fits(size))) {
      return sizes_[dim] = size;
    }
  }
  refuse("no size of {} fits --dim and the other dimensions", dim);
}

void Sketch::add(const Choice& usual, TensorRole role) {
  const auto own = std::ranges::find(design_.choices, usual.tensor, &Choice::tensor);
  const Choice& choice = own == design_.choices.end() ? usual : *own;
  if (!choice.pattern) {
    return;
  }
  Shape shape;
  for (const std::string& axis : choice.axes.empty() ? usual.axes : choice.axes) {
    shape.push_back(size(axis));
  }
  if (element_count(shape) > kMostElements) {
    refuse("tensor '{}' {} is past the limit of {} elements for a vector", usual.tensor,
           to_string(shape), kMostElements);
  }
  case_.inputs[usual.tensor] =
      fill_tensor(dtype_for(role, dtype_), shape, mix(seed_, usual.tensor), choice.pattern);
}

void Sketch::add(const std::string& name, const Names& axes, const Pattern& usual,
                 TensorRole role) {
  add({name, usual, axes}, role);
}

void Sketch::add_optional(const std::string& name, const Names& axes, TensorRole role) {
  add({name, nullptr, axes}, role);
}

void Sketch::store(const Names& always, const TypesByName& types) {
  if (find_variant(case_.variant).find_specialty("quantized_pools") != nullptr) {
    quantize_pools(case_, always, types);
  }
  if (find_variant(case_.variant).find_specialty("k_type") != nullptr) {
    store_inputs(case_, always, design_.codes,
                 {.stays_in_f16 = dtype_ == DType::f16, .seed = seed_});
  }
}

Problem Sketch::finish() const {
  // The answers must follow from the parameters as they are stored, with `scale` as a double.
  Case resolved = case_;
  const Problem forward = validate(case_);
  resolved.params = params_to_store(forward);
  if (design_.gradients) {
    const auto own = std::ranges::find(design_.choices, kGradOut, &Choice::tensor);
    resolved.inputs[kGradOut] =
        fill_tensor(dtype_, forward.output_specs[0].shape, mix(seed_, kGradOut),
                    own == design_.choices.end() ? normal() : own->pattern);
  }
  Problem problem = validate(resolved);
  if (!rules_.allows_case(problem)) {
    refuse("{} is outside --dim", problem.describe_dims());
  }
  for (const Choice& choice : design_.choices) {
    if (problem.find(choice.tensor) == nullptr) {
      refuse("it is about the tensor '{}', which the parameters leave out", choice.tensor);
    }
  }
  return problem;
}

}  // namespace attncheck::golden
