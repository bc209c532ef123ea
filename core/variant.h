// The table of variants and their schemas.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "core/params.h"
#include "core/schema.h"

namespace attncheck {

class Binder;
class Presentation;
struct Problem;

// A property that a variant has whenever its parameters have these values.
struct Claim {
  std::string property;
  Params where = {};
};

// A feature that few kernels have. A built-in kernel skips a case with one unless it asks for it,
// and the gate draws them in batches of their own, for the kernels that do.
struct Specialty {
  std::string name;  // as --always and Traits::asks_for have it
  Names arguments;   // that a kernel has to take for it
  bool (*is_in)(const Problem&);
  Names dims = {};  // that only such a case has, and tensors that only come along with it
  // It says how inputs are stored. Those have a batch to themselves and no gradients, and a
  // built-in kernel that takes no stored types gets their values.
  bool is_of_storage = false;
  bool is_users_own = false;  // only --param can state it, and the gate draws none
  // A kernel that takes it, and none of these arguments, has nothing to go by in a case without it.
  Names stands_in_for = {};
  // It is only this tensor in f32 beside 16-bit ones, which every built-in kernel reads.
  std::string widens = {};
};

struct Variant {
  std::string name;
  std::string summary;
  std::vector<ParamSpec> params;
  std::vector<Dimension> dims;
  std::vector<TensorSchema> inputs;
  std::vector<TensorSchema> outputs;
  bool has_weights = false;  // beside its inputs, as a layer of a model has
  // It only moves elements, so it is judged bit for bit, and has no budgets and no gradients.
  bool is_exact = false;
  // Says which of the tensors a case has to have, given its parameters, and checks what they hold.
  void (*declare)(Binder&);
  // Beyond the properties that every variant has.
  std::vector<Claim> claims = {};
  std::vector<const Presentation*> presentations = {};
  std::vector<Specialty> specialties = {};

  bool has_param(std::string_view param) const;

  // Each is null for a name that the variant does not state.
  const Dimension* find_dim(std::string_view dim) const;
  const TensorSchema* find_input(std::string_view input) const;
  const TensorSchema* find_output(std::string_view output) const;
  const Specialty* find_specialty(std::string_view specialty) const;

  // The names that --dim can limit.
  Names dim_names() const;
  Names dims_that_are(DimTrait trait) const;
  // In the order of `kinds`.
  Names dims_counting(std::initializer_list<Counts> kinds) const;
  // Those that count tokens.
  Names lengths() const;

  Names inputs_that_are(TensorTrait trait) const;
  // The optional tensors and parameters that a program gets only on request.
  Names arguments_on_request() const;
  // Whether --always or --param names the specialty, or one of those that it has.
  bool is_requested(std::string_view specialty, const Names& always, const Params& fixed) const;
  // The outputs that feed an input of the next call.
  std::vector<TensorSchema> carried() const;
  bool updates_in_place(std::string_view input) const;
  // Whether a result has to have it. That is the first output, and any that is updated in place.
  bool requires_output(std::string_view output) const;
  bool follows_layout(std::string_view tensor) const;
  // Whether --layout bshd applies to any of its tensors.
  bool has_layout() const { return !inputs_that_are(TensorTrait::follows_layout).empty(); }
};

const std::vector<Variant>& all_variants();
Names variant_names();
// Of all variants.
Names specialty_names();
// Those of the first release. A kernel that declares no variants and a golden suite for which none
// are named have these, so the list never grows.
const Names& original_variants();
const Variant& find_variant(std::string_view name);

}  // namespace attncheck
