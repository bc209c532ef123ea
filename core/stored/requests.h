// What --dtype asks for, and what that does to a given case.
#pragma once

#include <optional>

#include "core/problem.h"

namespace attncheck {

struct TypeRequests {
  std::vector<DType> storages;
  TypesByName by_name;

  // From items such as "bf16" and "k=e4m3". A quantized type by itself is for q, k and v.
  static TypeRequests parse(const Names& items);
};

// The items that parse() would make these of, as in "k=e4m3".
Names items_of(const TypesByName& types);

// Whether the variant has each of these tensors, in such a type.
bool has_types(const Variant& variant, const TypesByName& types);

// The parameters that name the quantized ones among these types.
Params type_params(const Variant& variant, const TypesByName& types);

// With those parameters, except that of a tensor which another one replaces. Refuses a conflict.
Params with_type_params(const Variant& variant, const TypesByName& types, Params params);

// Each tensor for which a quantized type is asked for or named is taken as that type's bytes if it
// holds bytes, and is otherwise rounded to it. Refuses what would overflow or be ambiguous.
Case with_quantized_types(Case given, const TypesByName& types);

// The case before it was quantized, if that is known: from tensors such as `k_unquantized`, which
// this takes out of it, or from floating ones that are about to be rounded to these types.
std::optional<Case> take_unquantized(Case& given, const TypesByName& types);

}  // namespace attncheck
