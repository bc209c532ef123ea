// What a variant states to let a kernel take q, k and v as codes with scales.
#include <algorithm>

#include "core/schemas/schemas.h"
#include "core/stored/descales.h"
#include "core/stored/formats.h"
#include "core/stored/names.h"

namespace attncheck::schemas {
namespace {

void declare_scales(Binder& binder, const std::string& input) {
  const auto type = type_named_for(input, binder.params());
  for (const std::string& name : {descale_of(input), block_scales_of(input)}) {
    if (!type && binder.has(name)) {
      refuse("tensor '{}' needs a tensor '{}' with a stored type of its own", name, input);
    }
  }
  binder.optional(descale_of(input));
  if (type && stored_format(*type).block > 0) {
    binder.input(block_scales_of(input));
  } else {
    binder.optional(block_scales_of(input));
  }
}

}  // namespace

Variant with_stored_inputs(Variant variant) {
  for (const std::string input : {"q", "k", "v"}) {
    variant.params.push_back({.name = type_param_of(input),
                              .kind = Kind::word,
                              .default_value = "null",
                              .words = stored_type_names(),
                              .only_judges = true});
    Names axes = variant.find_input(input)->axes;
    for (const std::string& name : {descale_of(input), block_scales_of(input)}) {
      axes.back() = name + " in a row";
      variant.dims.push_back({axes.back(), Counts::channels, {derived}});
      variant.inputs.push_back(
          {name, axes, TensorRole::scale, {follows_layout, TensorTrait::on_request}});
    }
  }
  // vLLM's names. Its q_scale is left out, since it passes that beside a 16-bit q and ignores it.
  for (const std::string input : {"k", "v"}) {
    const auto descale = std::ranges::find(variant.inputs, descale_of(input), &TensorSchema::name);
    descale->other_names = {input + "_scale"};
  }
  const std::vector<ParamSpec> params = {
      {"descale", Kind::word, R"("tensor")", {"tensor", "head", "token", "block"}},
      {"descale_block", Kind::sizes, "null"},
      {.name = kValueDim,
       .kind = Kind::positive_count,
       .default_value = "null",
       .other_names = {"head_dim_v"}}};
  for (const ParamSpec& param : params) {
    variant.params.push_back(param);
    variant.params.back().on_request = true;
  }
  const auto is_typed = [](const Problem& one) {
    return one.given.is_set("q_type") || one.given.is_set("k_type") || one.given.is_set("v_type");
  };
  const auto is_latent = [](const Problem& one) { return one.given.is_set(kValueDim); };
  variant.specialties.push_back({"k_type", {"k_type"}, is_typed, {}, /*is_of_storage=*/true});
  variant.specialties.push_back({kValueDim, {kValueDim}, is_latent, {}, /*is_of_storage=*/true});
  std::ranges::find(variant.inputs, "v", &TensorSchema::name)->replaced_by = kValueDim;
  return variant;
}

void declare_stored_inputs(Binder& binder) {
  const Params& params = binder.params();
  const DescaleShape checked(params);
  bool is_stored = params.is_set(kValueDim);
  if (is_stored && (params.is_set("v_type") || binder.has("v_descale"))) {
    refuse("with value_dim, 'v' is a part of 'k', and has no type or scales of its own");
  }
  for (const std::string input : {"q", "k", "v"}) {
    declare_scales(binder, input);
    is_stored = is_stored || params.is_set(type_param_of(input));
  }
  if (is_stored && binder.has(kGradOut)) {
    refuse("a case with quantized inputs, descales or value_dim has no gradients");
  }
}

}  // namespace attncheck::schemas
