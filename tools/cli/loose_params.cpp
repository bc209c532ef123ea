#include "tools/cli/loose_params.h"

#include <algorithm>

#include "core/error.h"

namespace attncheck::cli {
namespace {

const ParamSpec* spec_in(const Variant& variant, const std::string& name) {
  const auto found = std::ranges::find(variant.params, name, &ParamSpec::name);
  return found == variant.params.end() ? nullptr : &*found;
}

// An object holds the parameters of another variant.
const ParamSpec* find_spec(const Variant& variant, const std::string& name) {
  const size_t dot = name.find('.');
  const ParamSpec* spec = spec_in(variant, name.substr(0, dot));
  if (spec == nullptr || dot == std::string::npos) {
    return spec;
  }
  for (const std::string& other :
       spec->kind == ParamSpec::Kind::object ? variant_names() : Names()) {
    if (const ParamSpec* inner = spec_in(find_variant(other), name.substr(dot + 1))) {
      return inner;
    }
  }
  return nullptr;
}

Params param_from(const std::string& name, const ParamSpec& spec, const Tensor& array) {
  const bool is_pair = spec.kind == ParamSpec::Kind::tile && array.size() == 2;
  const bool is_list = spec.kind == ParamSpec::Kind::counts || spec.kind == ParamSpec::Kind::sizes;
  if ((is_list || is_pair) && array.rank() <= 1) {
    return Params().with_reals(name, array.values());
  }
  if (array.size() != 1) {
    refuse("parameter '{}' takes one value, but its array has shape {}", name,
           to_string(array.shape()));
  }
  const double value = array.values()[0];
  return spec.kind == ParamSpec::Kind::flag && (value == 0 || value == 1)
             ? Params().with_flag(name, value == 1)
             : Params().with_real(name, value);
}

}  // namespace

bool is_parameter(const Variant& variant, const std::string& name) {
  return find_spec(variant, name) != nullptr;
}

void add_params(const Params& more, const std::string& source, Case& gathered) {
  for (const std::string& name : more.conflicts(gathered.params)) {
    refuse("{} {}={} conflicts with the case, which has {}", source, name, more.text(name),
           gathered.params.text(name));
  }
  gathered.params = gathered.params.merged(more);
}

void move_arrays_to_params(Case& gathered) {
  const Variant& variant = find_variant(gathered.variant);
  for (const auto& [name, array] : TensorMap(gathered.inputs)) {
    if (const ParamSpec* spec = find_spec(variant, name)) {
      add_params(param_from(name, *spec, array), "the array", gathered);
      gathered.inputs.erase(name);
    }
  }
}

}  // namespace attncheck::cli
