// Cases that are made from another one, whatever its variant.
#pragma once

#include <functional>
#include <optional>

#include "properties/generators/recipe.h"

namespace attncheck {

// Nothing if the case is invalid, or outside the limits.
std::optional<Problem> if_allowed(const Case& changed, const Limits& limits);

// The same shapes and parameters, with other contents in each input that `chosen` names and that
// can take others. No value grows or changes its sign, so what was stable stays so.
Problem with_new_contents(const Problem& problem, const Limits& limits,
                          const std::function<bool(const TensorSpec&)>& chosen);

// With those of `dims` that the problem has cut to at most `size`, if that is allowed and cuts any.
std::optional<Problem> cut_to(const Problem& problem, const Names& dims, int64_t size,
                              const Limits& limits);

}  // namespace attncheck
