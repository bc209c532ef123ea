// The sizes that --dim and --model name, and cases that have them.
#pragma once

#include <vector>

#include "properties/generators/recipe.h"

namespace attncheck {

struct NamedSize {
  std::string dim;
  int64_t size = 0;
  bool required = true;       // a run that does not judge it has no verdict
  std::string obstacle = {};  // why no case can have it, if so
  // A mod may leave no weight to the keys that a probe is about, so random inputs come first.
  bool under_mods = false;
};

// Each listed size, and for each end of a range the nearest size that the other limits allow.
std::vector<NamedSize> named_sizes(const Variant& variant, const Limits& limits, bool gradients);

// The cases for one of them, without a type or a seed.
std::vector<Recipe> recipes_for(const NamedSize& named, const Variant& variant, bool gradients);

// The case by which named_sizes() has found that it is possible.
Recipe least_recipe_for(const std::string& dim, int64_t size, const Variant& variant,
                        bool gradients);

}  // namespace attncheck
