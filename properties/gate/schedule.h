// The rounds of probes and properties that a run of the gate has, and making a case of a recipe.
#pragma once

#include <vector>

#include "properties/checks/properties.h"
#include "properties/variants/suite.h"
#include "reference/copies.h"

namespace attncheck {

// The cases of one variant and type. Case `index` depends on nothing but these arguments.
class Schedule {
 public:
  // `named` are the properties that were asked for by name, if any. They run even where the fixed
  // parameters break the variant's claim. `offered` is as in Limits.
  Schedule(const Variant& variant, const Names& named, const Params& fixed, uint64_t seed,
           bool gradients = false, const Names& offered = {});

  bool empty() const { return scenarios_.empty(); }
  int64_t default_cases(DType dtype) const;
  // How many it runs under --cases.
  int64_t share_of(int64_t cases) const;
  Recipe recipe(DType dtype, int64_t index) const;
  uint64_t seed_of(DType dtype, int64_t index) const;
  const Variant& variant() const { return variant_; }
  bool has_gradients() const { return gradients_; }
  // The index of the first case of a property, if it has cases of its own.
  std::optional<int64_t> first_of(std::string_view property) const;
  int64_t round_length() const { return std::ssize(scenarios_); }

 private:
  struct Scenario {
    const Property* property;
    Probe probe;
  };

  const Variant& variant_;
  uint64_t seed_;
  bool gradients_;
  std::vector<Scenario> scenarios_;
};

struct Generated {
  Recipe recipe;  // with its choices
  Problem problem;
  std::shared_ptr<const reference::Copies> copies = {};  // if the problem is made of them
};

// Throws InputError if the recipe gives no valid case inside the limits.
Generated generate(const Recipe& recipe, const Limits& limits);

// Tries further seeds where the limits rule out a new recipe's first draw.
Generated generate_first_fit(Recipe recipe, const Limits& limits);

}  // namespace attncheck
