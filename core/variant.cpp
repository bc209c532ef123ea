#include "core/variant.h"

#include <algorithm>

#include "core/schemas/schemas.h"

namespace attncheck {
namespace {

template <class T>
const T* entry_named(const std::vector<T>& entries, std::string_view name) {
  const auto found = std::ranges::find(entries, name, &T::name);
  return found == entries.end() ? nullptr : &*found;
}

template <class T, class Predicate>
Names names_where(const std::vector<T>& entries, Predicate wanted) {
  Names names;
  for (const T& entry : entries) {
    if (wanted(entry)) {
      names.push_back(entry.name);
    }
  }
  return names;
}

}  // namespace

bool Variant::has_param(std::string_view param) const {
  const std::string_view outermost = param.substr(0, param.find('.'));
  return std::any_of(params.begin(), params.end(),
                     [&](const ParamSpec& spec) { return spec.name == outermost; });
}

const Dimension* Variant::find_dim(std::string_view dim) const {
  return entry_named(dims, dim);
}

const TensorSchema* Variant::find_input(std::string_view input) const {
  return entry_named(inputs, input);
}

const TensorSchema* Variant::find_output(std::string_view output) const {
  return entry_named(outputs, output);
}

const Specialty* Variant::find_specialty(std::string_view specialty) const {
  return entry_named(specialties, specialty);
}

Names Variant::dim_names() const {
  return names_where(dims, [](const Dimension& dim) { return !dim.is(DimTrait::derived); });
}

Names Variant::dims_that_are(DimTrait trait) const {
  return names_where(dims, [&](const Dimension& dim) { return dim.is(trait); });
}

Names Variant::dims_counting(std::initializer_list<Counts> kinds) const {
  Names names;
  for (const Counts kind : kinds) {
    const Names more = names_where(dims, [&](const Dimension& dim) { return dim.counts == kind; });
    names.insert(names.end(), more.begin(), more.end());
  }
  return names;
}

Names Variant::lengths() const {
  return names_where(dims, [](const Dimension& dim) { return dim.is_length(); });
}

Names Variant::inputs_that_are(TensorTrait trait) const {
  return names_where(inputs, [&](const TensorSchema& input) { return input.is(trait); });
}

Names Variant::arguments_on_request() const {
  Names names = inputs_that_are(TensorTrait::on_request);
  const Names more = names_where(params, [](const ParamSpec& spec) { return spec.on_request; });
  names.insert(names.end(), more.begin(), more.end());
  return names;
}

bool Variant::is_requested(std::string_view specialty, const Names& always,
                           const Params& fixed) const {
  const Names later = arguments_on_request();
  Names names = find_specialty(specialty)->arguments;
  std::erase_if(names, [&](const std::string& one) { return !contains(later, one); });
  names.emplace_back(specialty);
  return std::ranges::any_of(
      names, [&](const std::string& one) { return contains(always, one) || fixed.has(one); });
}

std::vector<TensorSchema> Variant::carried() const {
  std::vector<TensorSchema> found = outputs;
  std::erase_if(found, [](const TensorSchema& output) { return output.feeds.empty(); });
  return found;
}

bool Variant::updates_in_place(std::string_view input) const {
  const TensorSchema* schema = find_input(input);
  return schema != nullptr && schema->is(TensorTrait::updated_in_place);
}

bool Variant::requires_output(std::string_view output) const {
  return output == outputs.front().name || updates_in_place(output);
}

bool Variant::follows_layout(std::string_view tensor) const {
  const auto moves = [](const TensorSchema* schema) {
    return schema != nullptr && schema->is(TensorTrait::follows_layout);
  };
  return moves(find_input(tensor)) || moves(find_output(tensor));
}

const std::vector<Variant>& all_variants() {
  static const std::vector<Variant> variants = {
#define ATTNCHECK_VARIANT(name) schemas::name(),
#include "core/schemas/variants.inc"
  };
  return variants;
}

Names variant_names() {
  Names names;
  for (const Variant& variant : all_variants()) {
    names.push_back(variant.name);
  }
  return names;
}

Names specialty_names() {
  Names names;
  for (const Variant& variant : all_variants()) {
    std::ranges::transform(variant.specialties, std::back_inserter(names), &Specialty::name);
  }
  return names;
}

const Names& original_variants() {
  static const Names kOriginal = {"softmax", "linear", "gated_delta", "rope",   "axial_contract",
                                  "rmsnorm", "swiglu", "fractal",     "hybrid", "transformer_layer",
                                  "axial"};
  return kOriginal;
}

const Variant& find_variant(std::string_view name) {
  for (const Variant& variant : all_variants()) {
    if (variant.name == name) {
      return variant;
    }
  }
  refuse_unknown("variant", name, variant_names());
}

}  // namespace attncheck
