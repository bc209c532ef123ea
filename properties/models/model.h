// The shapes and options of one model's layers, for --model.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "properties/generators/recipe.h"

namespace attncheck {

struct ModelLayer {
  std::string variant;
  std::map<std::string, Shape> heads;  // which --dim may replace, as for a tensor-parallel rank
  Dims widths;
  std::string length = "L";  // the dimension that the context bounds
  // The values that a parameter takes among the layers, with any default first.
  std::map<std::string, Names, std::less<>> menus = {};
  Names always = {};
  Names without = {};
  Names needs = {};   // a kernel that lacks one of these cannot run the model
  Names unread = {};  // keys of its config that may bear on it, and are not known
  // A kernel that takes one of the tensors `holders` gets the parameters `held` within it.
  Names holders = {};
  Names held = {};
  Names wishes = {};  // a kernel that lacks one of these is checked without it, after a warning
  // Unless --variant names it, it is left out for kernels that cannot run it and can run another.
  bool is_dispensable = false;
  std::string specialty = {};  // it is the variant's form for a kernel that always has this

  bool has_shape(const Dims& dims) const;
};

struct Model {
  std::string name;
  int64_t context = 0;  // in tokens, or 0 if it has no limit
  // A variant may come in several forms. The first that fits --dim is taken.
  std::vector<ModelLayer> layers;

  std::map<std::string, std::string> unstated = {};  // by variant, why it has no such layer

  Names variants() const;
};

const std::vector<Model>& known_models();

// A known name, a transformers config.json, or the folder that holds one.
Model find_model(const std::string& name);

// The user's limits, with the model's. Refuses a kernel that could not run the model.
Limits narrowed_to(const Model& model, const Variant& variant, Limits limits);

}  // namespace attncheck
