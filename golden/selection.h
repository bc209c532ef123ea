// Which vectors a command is about. An empty list selects all.
#pragma once

#include <vector>

#include "core/case.h"
#include "core/dtype.h"
#include "core/variant.h"
#include "properties/generators/dim_rules.h"

namespace attncheck::golden {

struct Selection {
  Names variants;
  std::vector<DType> dtypes;
  DimRules dims;
  Params params;
  Names always = {};
  TypesByName types = {};  // of single tensors

  // Refuses a variant, a dimension or a parameter that is unknown, or has a value that it cannot.
  void require_valid() const;

  bool has_variant(const std::string& variant) const;

  // The problem with all that --always names, if need be in a presentation. Refuses any other.
  Problem with_needs(const Problem& problem, uint64_t seed) const;

  // Whether it has each tensor in the type that is asked for.
  bool has_types_of(const Problem& problem) const;

  // The fixed parameters that this variant has.
  Params params_for(const Variant& variant) const;
};

}  // namespace attncheck::golden
