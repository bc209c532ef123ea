// Faults that only the sizes of real models show, or two large sizes together.
#include "selftest/faults/table.h"

namespace attncheck::faults {
namespace {

using enum Fault;

constexpr Entry kSoftmaxShapes[] = {
    {"merged-with-lse-of-first-head",
     "splits of 512 keys are merged with the first head's lse",
     {.fault = merged_with_lse_of_first_head, .split_keys = 512}},
    {"item-index-wraps-at-8",
     "batch item b reads the values of item b mod 8",
     {item_index_wraps, 8}},
    {"item-index-wraps-at-256",
     "batch item b reads the values of item b mod 256",
     {item_index_wraps, 256}},
    {"head-index-wraps-at-16", "head h reads the input of head h mod 16", {head_index_wraps, 16}},
    {"head-index-wraps-at-64", "head h reads the input of head h mod 64", {head_index_wraps, 64}},
    {"group-wraps-at-8",
     "past 8 query heads, a group repeats its first ones",
     {index_in_group_wraps, 8}},
    {"group-wraps-at-64",
     "past 64 query heads, a group repeats its first ones",
     {index_in_group_wraps, 64}},
    {"group-taken-as-power-of-two",
     "a group of more than 4 heads is rounded up to a power of two",
     {group_taken_as_power_of_two, 4}},
    {"far-tokens-of-first-head",
     "past 1,024 tokens, every head reads the first one's values",
     {far_tokens_of_first_head, 1024}},
    {"far-tokens-of-first-item",
     "past 1,024 tokens, every batch item reads the first one's values",
     {far_tokens_of_first_item, 1024}},
    {"far-tokens-lose-wide-channels",
     "past 512 tokens, only 64 channels of the values are loaded",
     {far_tokens_lose_wide_channels, 512}},
    {"value-channels-past-256-dropped",
     "only 256 channels of v are loaded",
     {last_value_channels_dropped, 256}},
    {"query-channels-past-512-dropped",
     "only 512 channels of q are loaded",
     {last_query_channels_dropped, 512}},
    {"window-from-512-ignored",
     "a left window of 512 or more is ignored",
     {long_window_ignored, 512}},
    {"window-from-4095-ignored",
     "a left window of 4,095 or more is ignored",
     {long_window_ignored, 4095}},
    {"packed-sequences-past-32-dropped",
     "only 32 packed sequences are computed",
     {late_sequences_dropped, 32}},
    {"packed-later-sequences-cut-short",
     "packed sequences after the first end at 1,024 tokens",
     {later_sequences_cut_short, 1024}},
};

constexpr Entry kLinearShapes[] = {
    {"linear-item-index-wraps-at-8",
     "batch item b reads the values of item b mod 8",
     {item_index_wraps, 8}},
    {"linear-head-index-wraps-at-16",
     "head h reads the input of head h mod 16",
     {head_index_wraps, 16}},
    {"linear-far-tokens-of-first-head",
     "past 1,024 tokens, every head reads the first one's values",
     {far_tokens_of_first_head, 1024}},
    {"linear-far-tokens-of-first-item",
     "past 1,024 tokens, every batch item reads the first one's values",
     {far_tokens_of_first_item, 1024}},
    {"linear-far-tokens-lose-wide-channels",
     "past 512 tokens, only 64 channels of the values are loaded",
     {far_tokens_lose_wide_channels, 512}},
    {"linear-channels-past-256-dropped",
     "only 256 channels of v are loaded",
     {last_value_channels_dropped, 256}},
    {"linear-later-sequences-cut-short",
     "packed sequences after the first end at 256 tokens",
     {later_sequences_cut_short, 256}},
};

constexpr Entry kDeltaShapes[] = {
    {"delta-item-index-wraps-at-8",
     "batch item b reads the values of item b mod 8",
     {item_index_wraps, 8}},
    {"delta-head-index-wraps-at-16",
     "head h reads the input of head h mod 16",
     {head_index_wraps, 16}},
    {"delta-group-wraps-at-8",
     "past 8 query heads, a group repeats its first ones",
     {index_in_group_wraps, 8}},
    {"delta-far-tokens-of-first-head",
     "past 1,024 tokens, every head reads the first one's values",
     {far_tokens_of_first_head, 1024}},
    {"delta-far-tokens-of-first-item",
     "past 1,024 tokens, every batch item reads the first one's values",
     {far_tokens_of_first_item, 1024}},
    {"delta-far-tokens-lose-wide-channels",
     "past 512 tokens, only 64 channels of the values are loaded",
     {far_tokens_lose_wide_channels, 512}},
    {"delta-channels-past-256-dropped",
     "only 256 channels of v are loaded",
     {last_value_channels_dropped, 256}},
    {"delta-sequences-past-32-dropped",
     "only 32 packed sequences are computed",
     {late_sequences_dropped, 32}},
    {"delta-later-sequences-cut-short",
     "packed sequences after the first end at 256 tokens",
     {later_sequences_cut_short, 256}},
};

constexpr Entry kRopeShapes[] = {
    {"rope-item-index-wraps-at-8",
     "batch item b reads the values of item b mod 8",
     {item_index_wraps, 8}},
    {"rope-head-index-wraps-at-16",
     "head h reads the input of head h mod 16",
     {head_index_wraps, 16}},
    {"rope-far-tokens-of-first-head",
     "past 1,024 tokens, every head reads the first one's values",
     {far_tokens_of_first_head, 1024}},
};

constexpr Entry kAxialContractShapes[] = {
    {"axial-contract-item-index-wraps-at-8",
     "batch item b reads the values of item b mod 8",
     {item_index_wraps, 8}},
    {"axial-contract-channels-past-128-dropped",
     "only 128 channels of x are loaded",
     {last_value_channels_dropped, 128}},
};

constexpr Entry kRmsnormShapes[] = {
    {"rmsnorm-item-index-wraps-at-8",
     "batch item b reads the values of item b mod 8",
     {item_index_wraps, 8}},
    {"rmsnorm-channels-past-8192-dropped",
     "only 8,192 channels of x are loaded",
     {last_value_channels_dropped, 8192}},
};

constexpr Entry kSwigluShapes[] = {
    {"swiglu-item-index-wraps-at-8",
     "batch item b reads the values of item b mod 8",
     {item_index_wraps, 8}},
    {"swiglu-channels-past-2048-dropped",
     "only 2,048 channels of x are loaded",
     {last_value_channels_dropped, 2048}},
};

constexpr Entry kFractalShapes[] = {
    {"fractal-item-index-wraps-at-8",
     "batch item b reads the values of item b mod 8",
     {item_index_wraps, 8}},
};

constexpr Entry kHybridShapes[] = {
    {"hybrid-item-index-wraps-at-8",
     "batch item b reads the values of item b mod 8",
     {item_index_wraps, 8}},
};

constexpr Entry kTransformerShapes[] = {
    {"transformer-item-index-wraps-at-8",
     "batch item b reads the values of item b mod 8",
     {item_index_wraps, 8}},
};

constexpr Entry kAxialShapes[] = {
    {"axial-item-index-wraps-at-8",
     "batch item b reads the values of item b mod 8",
     {item_index_wraps, 8}},
};

constexpr Entry kSoftmaxBackwardShapes[] = {
    {"softmax-backward-head-index-wraps",
     "head h reads the grad_out of head h mod 16",
     {grad_out_head_wraps, 16}},
};

constexpr Entry kLinearBackwardShapes[] = {
    {"linear-backward-head-index-wraps",
     "head h reads the grad_out of head h mod 16",
     {grad_out_head_wraps, 16}},
};

}  // namespace

std::vector<Group> real_shape_faults() {
  return {
      {"softmax", kRealShapes, kSoftmaxShapes},
      {"linear", kRealShapes, kLinearShapes},
      {"gated_delta", kRealShapes, kDeltaShapes},
      {"rope", kRealShapes, kRopeShapes},
      {"axial_contract", kRealShapes, kAxialContractShapes},
      {"rmsnorm", kRealShapes, kRmsnormShapes},
      {"swiglu", kRealShapes, kSwigluShapes},
      {"fractal", kRealShapes, kFractalShapes},
      {"hybrid", kRealShapes, kHybridShapes},
      {"transformer_layer", kRealShapes, kTransformerShapes},
      {"axial", kRealShapes, kAxialShapes},
      {"softmax", kBackward, kSoftmaxBackwardShapes},
      {"linear", kBackward, kLinearBackwardShapes},
  };
}

}  // namespace attncheck::faults
