#include "properties/faults/catalogue.h"
#include "properties/faults/kernels.h"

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

std::vector<ImplementationPtr> make_controls() {
  const Names all = variant_names();
  const Names layers = {"swiglu", "fractal", "hybrid", "transformer_layer", "axial"};
  const Names products = {"softmax", "linear", "gated_delta",       "axial_contract", "swiglu",
                          "fractal", "hybrid", "transformer_layer", "axial"};
  const Names softmax = {"softmax"};
  const Names delta = {"gated_delta"};
  const Names trained = {"softmax", "linear"};
  constexpr bool kDifferentiates = true;
  return {
      control("plain", "f32 throughout, with each output rounded once", "strict", all, {}),
      control("exp2", "exponentials in base 2", "strict", softmax, {.exp2 = true}),
      control("lazy-rescaling", "the maximum moves only when a weight would pass 256", "strict",
              softmax, {.lazy_rescaling = true, .rounds_operands = true}),
      control("offset-maximum", "the maximum is raised by three binades", "strict", softmax,
              {.offset_maximum = true, .rounds_operands = true}),
      control("split-keys", "splits of 48 keys, merged through their lse", "strict", softmax,
              {.split_keys = 48}),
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
  };
}

}  // namespace

const std::vector<ImplementationPtr>& control_kernels() {
  static const std::vector<ImplementationPtr> kControls = make_controls();
  return kControls;
}

}  // namespace attncheck
