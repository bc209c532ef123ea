#include <algorithm>

#include "selftest/faults/append_codes.h"
#include "selftest/faults/catalogue.h"
#include "selftest/faults/kernels.h"
#include "selftest/faults/quantizing.h"
#include "selftest/faults/selection.h"
#include "selftest/faults/stored.h"
#include "selftest/faults/weighting.h"

namespace attncheck {
namespace {

ImplementationPtr control(const char* name, const char* summary, const char* contract,
                          const Names& variants, const faults::Quirks& quirks,
                          bool differentiates = false) {
  return faults::with_quirks({.name = name,
                              .summary = summary,
                              .variants = variants,
                              .contract = Contract::parse(contract),
                              .keeps_promises = true},
                             quirks, differentiates);
}

using faults::Merge;

constexpr bool kDifferentiates = true;

std::vector<ImplementationPtr> forward_controls() {
  const Names all = faults::kernel_variants();
  const Names layers = {"swiglu", "fractal", "hybrid", "transformer_layer", "axial"};
  const Names products = {"softmax", "linear", "gated_delta",       "axial_contract", "swiglu",
                          "fractal", "hybrid", "transformer_layer", "axial"};
  const Names softmax = {"softmax"};
  const Names delta = {"gated_delta"};
  return {
      control("plain", "f32 throughout, with each output rounded once", "strict", all, {}),
      control("exp2", "exponentials in base 2", "strict", softmax, {.exp2 = true}),
      control("lazy-rescaling", "the maximum moves only when a weight would pass 256", "strict",
              softmax, {.lazy_rescaling = true, .rounds_operands = true}),
      control("offset-maximum", "the maximum is raised by three binades", "strict", softmax,
              {.offset_maximum = true, .rounds_operands = true}),
      control("split-keys", "splits of 48 keys, merged through their lse", "strict", softmax,
              {.split_keys = 48}),
      control("ring-of-eight",
              "eight parts, merged one by one with the weights exp(lse of a part - lse)", "strict",
              softmax, {.split_count = 8, .merge = Merge::one_by_one}),
      control("many-merges", "parts of 64 keys, merged in that way", "strict", softmax,
              {.split_keys = 64, .merge = Merge::one_by_one}),
      control("ring-by-sigmoid", "eight parts, each merged as out - sigmoid * (out - part)",
              "strict", softmax, {.split_count = 8, .merge = Merge::by_sigmoid}),
      control("flash-decoding",
              "splits of 64 keys, weighed by the lse of all and not divided again", "strict",
              softmax, {.split_keys = 64, .merge = Merge::through_total}),
      control("weights-from-lse", "a second pass makes the weights as exp(s - lse)", "strict",
              {"softmax", "hybrid"}, {.weights_from_lse = true}),
      control("reversed-tiles", "the last tile of keys comes first", "strict", softmax,
              {.tile_keys = 16, .reversed_tiles = true}),
      control("prescaled-query", "q is scaled, then rounded to the storage type", "fused", softmax,
              {.rounds_query = true}),
      control("rounded-weights", "weights are rounded for the second product only", "strict",
              softmax, {.rounds_operands = true}),
      control("rounded-weights-and-sum", "weights are rounded, and summed as rounded", "fused",
              softmax, {.rounds_operands = true, .rounds_summands = true}),
      control("approximate-tanh", "tanh is good to 2^-11 in 16-bit types", "fused", softmax,
              {.approximate_tanh = true}),
      control("fully-fused", "every rounding of the fused contract at once", "fused",
              {"softmax", "hybrid"},
              {.reversed_tiles = true,
               .exp2 = true,
               .rounds_operands = true,
               .rounds_query = true,
               .rounds_summands = true,
               .approximate_tanh = true}),
      control("truncating-accumulators", "sums are truncated after every 16 products", "strict",
              products, {.truncating_sums = true}),
      control("flush-to-zero", "f32 and bf16 subnormals become 0", "strict",
              {"softmax", "linear", "gated_delta"}, {.flush_to_zero = true}),
      control("tf32-operands", "f32 operands are cut to 10 fraction bits", "tf32", products,
              {.rounds_operands = true, .tf32 = true}),
      control("rounded-chunks",
              "features, weights within a chunk and the state operand are rounded", "fused",
              {"linear", "gated_delta", "fractal"},
              {.rounds_operands = true, .rounds_summands = true}),
      control("short-chunks", "chunks of 16 tokens, with the operands of each product rounded",
              "strict", delta, {.tile_keys = 16, .rounds_operands = true}),
      control("long-chunks", "chunks of 128 tokens, with every rounding of the fused contract",
              "fused", delta,
              {.tile_keys = 128,
               .rounds_operands = true,
               .rounds_query = true,
               .rounds_summands = true}),
      control("eager-recurrence", "a token at a time, with the state in the storage type", "eager",
              delta, {.tile_keys = 1, .rounds_operands = true, .rounds_intermediates = true}),
      control("f32-rope-tables", "frequencies and angles are computed in f32", "strict",
              {"rope", "hybrid", "transformer_layer"}, {.f32_angles = true}),
      control("rounded-operands", "every operand of a matrix product is rounded", "strict", layers,
              {.rounds_operands = true}),
      control("eager", "every intermediate tensor is rounded, scores and weights included", "eager",
              all, {.rounds_operands = true, .rounds_intermediates = true}),
  };
}

// One for each of Contract::hardware.
std::vector<ImplementationPtr> hardware_controls() {
  // One variant for each kind of budget.
  const Names products = {"softmax", "linear", "gated_delta", "axial_contract", "hybrid"};
  const Names softmaxes = {"softmax", "hybrid"};
  return {
      control("three-tf32", "each f32 product is three TF32 products", "strict,3xtf32", products,
              {.three_tf32 = true}),
      control("bf16-products", "f32 operands are rounded to bf16", "strict,bf16-products", products,
              {.rounds_operands = true, .bf16_products = true}),
      control("flushed-f16", "f16 subnormals become 0 in inputs, operands and outputs",
              "strict,flush-f16", products, {.rounds_operands = true, .flushes_f16 = true}),
      control("truncated-operands", "operands are truncated to the storage type",
              "strict,truncated-operands", products,
              {.rounds_operands = true, .truncates_operands = true}),
      control("truncated-conversions", "operands and outputs are truncated to the storage type",
              "strict,truncated", products,
              {.rounds_operands = true, .truncates_operands = true, .truncates_outputs = true}),
      control("polynomial-exp2", "the weights come from a cubic", "strict,polynomial-exp2",
              softmaxes, {.polynomial_exp2 = true}),
      control("values-in-f16", "the weighted values are summed in f16, a key at a time",
              "strict,values=f16", softmaxes, {.values_in_f16 = true}),
  };
}

std::vector<ImplementationPtr> backward_controls() {
  const Names trained = {"softmax", "linear"};
  const Names others = faults::autograd_variants();
  return {
      control("backward-plain", "gradients in f32, from lse and the rounded out", "strict", trained,
              {}, kDifferentiates),
      control("backward-rounded-operands", "gradients with every operand of a product rounded",
              "strict", trained, {.rounds_operands = true}, kDifferentiates),
      control("backward-fused", "gradients with every rounding of the fused contract", "fused",
              trained,
              {.exp2 = true,
               .rounds_operands = true,
               .rounds_summands = true,
               .approximate_tanh = true},
              kDifferentiates),
      control("backward-tf32", "gradients with f32 operands cut to 10 fraction bits", "tf32",
              trained, {.rounds_operands = true, .tf32 = true}, kDifferentiates),
      control("backward-after-merges",
              "gradients from the out and lse of parts that were merged one by one", "strict",
              {"softmax"}, {.split_keys = 64, .merge = Merge::one_by_one}, kDifferentiates),
      control("backward-after-sigmoids", "the same, where each of eight merges is a subtraction",
              "strict", {"softmax"}, {.split_count = 8, .merge = Merge::by_sigmoid},
              kDifferentiates),
      control("backward-hardware",
              "gradients with bf16 products in f32, and else truncated and flushed conversions",
              "strict,bf16-products,truncated,flush-f16", trained,
              {.rounds_operands = true,
               .bf16_products = true,
               .flushes_f16 = true,
               .truncates_operands = true,
               .truncates_outputs = true},
              kDifferentiates),
      control("autograd-plain", "gradients in f32, an operation at a time", "strict", others, {},
              kDifferentiates),
      control("autograd-rounded-operands", "the same, with every operand of a product rounded",
              "strict", others, {.rounds_operands = true}, kDifferentiates),
  };
}

std::vector<ImplementationPtr> paged_controls() {
  const auto paged = [](const char* name, const char* summary, const faults::Quirks& quirks) {
    return faults::paged_with_quirks(
        {.name = name, .summary = summary, .contract = Contract::strict(), .keeps_promises = true},
        quirks);
  };
  return {
      paged("page-by-page", "each page is one tile, with its weights rounded",
            {.tiles_are_pages = true, .rounds_operands = true}),
      paged("split-by-page", "each page is a split, and the splits are merged through their lse",
            {.split_pages = 1}),
      paged("paged-flash-decoding",
            "splits of four pages, weighed by the lse of all and not divided again",
            {.split_pages = 4, .merge = Merge::through_total}),
  };
}

ImplementationPtr specialist(const char* name, const char* summary, const char* contract,
                             const char* variant, const faults::Quirks& quirks,
                             bool differentiates = false) {
  return faults::with_quirks({.name = name,
                              .summary = summary,
                              .variants = {variant},
                              .contract = Contract::parse(contract),
                              .keeps_promises = true,
                              .asks_for = faults::specialties_of(variant)},
                             quirks, differentiates);
}

std::vector<ImplementationPtr> rope_and_delta_specialists() {
  return {
      specialist("scaled-rope-f32", "frequencies are scaled in f32, as transformers does", "strict",
                 "rope", {.f32_angles = true}),
      specialist("scaled-rope-eager", "the same, with tables and results in the storage type",
                 "eager", "rope", {.rounds_intermediates = true, .f32_angles = true}),
      specialist("scaled-rope-backward", "gradients through frequencies that are scaled in f32",
                 "strict", "rope", {.f32_angles = true}, kDifferentiates),
      specialist("normalizing-chunks",
                 "q and k are normalized in f32 and stored, and operands rounded", "strict",
                 "gated_delta", {.rounds_operands = true}),
      specialist("normalizing-fused",
                 "the same in chunks of 128, with every rounding of the fused contract", "fused",
                 "gated_delta",
                 {.tile_keys = 128,
                  .rounds_operands = true,
                  .rounds_query = true,
                  .rounds_summands = true}),
      specialist("normalizing-eager", "each step of the norm and of the recurrence is rounded",
                 "eager", "gated_delta",
                 {.tile_keys = 1, .rounds_operands = true, .rounds_intermediates = true}),
      specialist("normalizing-tf32",
                 "normalized rows and other f32 operands are cut to 10 fraction bits", "tf32",
                 "gated_delta", {.rounds_operands = true, .tf32 = true}),
      specialist("normalizing-backward",
                 "the norm's gradient comes from the rows as they were stored", "strict",
                 "gated_delta", {.rounds_operands = true}, kDifferentiates),
  };
}

std::vector<ImplementationPtr> make_controls() {
  std::vector<ImplementationPtr> all;
  for (const auto group : {forward_controls, rope_and_delta_specialists, hardware_controls,
                           backward_controls, paged_controls, faults::selection_controls,
                           faults::stored_controls, faults::weighting_controls,
                           faults::quantizing_append_controls, faults::quantizing::controls}) {
    std::ranges::move(group(), std::back_inserter(all));
  }
  return all;
}

}  // namespace

const std::vector<ImplementationPtr>& control_kernels() {
  static const std::vector<ImplementationPtr> kControls = make_controls();
  return kControls;
}

}  // namespace attncheck
