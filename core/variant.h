// The table of variants and their schemas.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/params.h"

namespace attncheck {

class Binder;

// A property that a variant has whenever its parameters have these values.
struct Claim {
  std::string property;
  Params where = {};
};

struct Variant {
  std::string name;
  std::string summary;
  std::vector<ParamSpec> params;
  // Declares the tensors and outputs, given the parameters, and checks what they hold.
  void (*declare)(Binder&);
  // The names that --dim can limit.
  Names dims;
  // Beyond the properties that every variant has.
  std::vector<Claim> claims;
  // Its activations are [B,H,L,D], so --layout applies to them.
  bool per_head = false;

  bool has_param(std::string_view param) const;
};

const std::vector<Variant>& all_variants();
Names variant_names();
const Variant& find_variant(std::string_view name);

}  // namespace attncheck
