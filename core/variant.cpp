#include "core/variant.h"

#include <algorithm>

#include "core/schemas/schemas.h"

namespace attncheck {

bool Variant::has_param(std::string_view param) const {
  const std::string_view outermost = param.substr(0, param.find('.'));
  return std::any_of(params.begin(), params.end(),
                     [&](const ParamSpec& spec) { return spec.name == outermost; });
}

const std::vector<Variant>& all_variants() {
  static const std::vector<Variant> variants = {
      schemas::softmax(),        schemas::linear(),
      schemas::gated_delta(),    schemas::rope(),
      schemas::axial_contract(), schemas::rmsnorm(),
      schemas::swiglu(),         schemas::fractal(),
      schemas::hybrid(),         schemas::transformer_layer(),
      schemas::axial(),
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

const Variant& find_variant(std::string_view name) {
  for (const Variant& variant : all_variants()) {
    if (variant.name == name) {
      return variant;
    }
  }
  refuse_unknown("variant", name, variant_names());
}

}  // namespace attncheck
