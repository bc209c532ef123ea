// The tensors and parameters that say how another tensor is stored.
#pragma once

#include <optional>
#include <string>

#include "core/params.h"
#include "core/variant.h"

namespace attncheck {

inline constexpr const char* kValueDim = "value_dim";

inline std::string type_param_of(std::string_view tensor) {
  return std::string(tensor) + "_type";
}

inline std::string descale_of(std::string_view tensor) {
  return std::string(tensor) + "_descale";
}

inline std::string block_scales_of(std::string_view tensor) {
  return std::string(tensor) + "_block_scales";
}

// The inputs that a variant lets a kernel take as codes with scales.
inline Names storable_inputs(const Variant& variant) {
  Names names;
  for (const TensorSchema& input : variant.inputs) {
    if (input.role == TensorRole::activation && variant.has_param(type_param_of(input.name))) {
      names.push_back(input.name);
    }
  }
  return names;
}

// Nothing for an ordinary floating tensor.
inline std::optional<DType> type_named_for(std::string_view tensor, const Params& params) {
  const std::string param = type_param_of(tensor);
  return params.is_set(param) ? std::optional(parse_stored_type(params.text(param))) : std::nullopt;
}

}  // namespace attncheck
