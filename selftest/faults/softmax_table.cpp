#include "selftest/faults/table.h"

namespace attncheck::faults {
namespace {

using enum Fault;

constexpr Entry kEmptyRows[] = {
    {"empty-row-nan", "a row with no visible key gives NaN", {empty_row_nan}},
    {"empty-rows-unwritten",
     "causal rows that stand before the first key are never written",
     {empty_rows_unwritten}},
    {"empty-row-averages",
     "a row with no visible key gives the mean of all the values",
     {empty_row_averages}},
    {"empty-splits-nan",
     "merging two empty splits of 128 keys gives NaN",
     {.fault = empty_splits_nan, .split_keys = 128}},
    {"empty-first-tile-nan",
     "a row whose first tile of keys is wholly masked gives NaN",
     {empty_first_tile_nan}},
};

constexpr Entry kMaximum[] = {
    {"no-maximum", "no maximum is subtracted", {no_maximum}},
    {"constant-maximum",
     "the constant 10 is subtracted in place of the maximum",
     {constant_maximum}},
    {"maximum-starts-at-zero", "the running maximum starts at 0", {maximum_starts_at_zero}},
    {"maximum-starts-finite", "the running maximum starts at -5e4", {maximum_starts_finite}},
    {"hidden-score-finite", "hidden keys get the score -1e4", {hidden_score_finite}},
    {"maximum-over-hidden-keys", "the maximum is taken before masking", {maximum_over_hidden_keys}},
    {"maximum-before-negative-scale",
     "the maximum is taken before scaling, so a negative scale makes it the minimum",
     {maximum_before_negative_scale}},
    {"small-rescale-skipped",
     "when the maximum grows by less than 0.1, only the denominator is rescaled",
     {small_rescale_skipped}},
};

constexpr Entry kGeometry[] = {
    {"always-top-left", "the causal corner is top left whatever `align` says", {always_top_left}},
    {"single-query-not-causal",
     "a single query sees every key, even at the top left",
     {single_query_not_causal}},
    {"corner-ignores-kv-len",
     "bottom right is measured from Lk, not from kv_len",
     {corner_ignores_kv_len}},
    {"left-window-too-wide", "the left window is one key too wide", {left_window_too_wide}},
    {"left-window-too-narrow", "the left window is one key too narrow", {left_window_too_narrow}},
    {"right-window-too-wide", "the right window is one key too wide", {right_window_too_wide}},
    {"long-window-too-wide",
     "a left window of 256 or more is one key too wide",
     {long_window_too_wide}},
    {"window-skips-edge-tile",
     "a left window of 128 or more skips a tile in which it has only one key",
     {window_skips_edge_tile}},
    {"zero-window-unlimited", "a left window of 0 is taken as no limit", {zero_window_unlimited}},
    {"padding-takes-weight",
     "past 64 keys, the zeros that fill the last tile take weight",
     {padding_takes_weight}},
    {"future-leaks-at-late-tile-edges",
     "past row 512, the last row of each tile sees one future key",
     {future_leaks_at_late_tile_edges}},
    {"broadcast-mask-indexed-as-full",
     "a mask shared by the batch reaches only its first item",
     {broadcast_mask_indexed_as_full}},
    {"mask-of-first-head", "every head uses the first head's mask", {mask_of_first_head}},
    {"kv-len-of-first-item",
     "every batch item uses the first item's kv_len",
     {kv_len_of_first_item}},
    {"zero-kv-len-unlimited", "a kv_len of 0 is taken as no limit", {zero_kv_len_unlimited}},
};

constexpr Entry kHeadsStrides[] = {
    {"key-head-modulo", "query head h reads key head h mod Hkv", {key_head_modulo}},
    {"bias-of-key-head", "the bias is indexed by the key head", {bias_of_key_head}},
    {"short-query-strides-ignored",
     "up to 8 queries are read as if contiguous",
     {short_query_strides_ignored}},
    {"value-uses-key-strides",
     "v is read with the strides of k when their shapes agree",
     {value_uses_key_strides}},
    {"channel-tail-dropped",
     "past 64 channels, those after the last multiple of 16 are left out of scores",
     {channel_tail_dropped}},
    {"query-scaled-in-place", "q is overwritten with its scaled values", {query_scaled_in_place}},
    {"writes-past-output",
     "elements are stored in pairs, so an odd count writes one past the end",
     {writes_past_output}},
};

constexpr Entry kSoftcapScale[] = {
    {"cap-after-mask",
     "the cap is applied after the mask, so hidden keys score -softcap",
     {cap_after_mask}},
    {"cap-after-bias", "the cap is applied after the bias", {cap_after_bias}},
    {"large-cap-ignored", "a cap of 30 or more is ignored", {large_cap_ignored}},
    {"tanh-overflows", "tanh is a ratio of exponentials, which is NaN past 44", {tanh_overflows}},
    {"scale-from-padded-head",
     "past 32 channels, the default scale comes from D rounded up to a multiple of 32",
     {scale_from_padded_head}},
    {"scale-from-value-head", "the default scale comes from Dv", {scale_from_value_head}},
    {"scale-one-percent-off", "the scale is 1% too large", {scale_one_percent_off}},
};

constexpr Entry kAlibiSinks[] = {
    {"alibi-signed-distance",
     "ALiBi rewards distance to the right of the query",
     {alibi_signed_distance}},
    {"alibi-from-row-index",
     "ALiBi measures from the top left whatever `align` says",
     {alibi_from_row_index}},
    {"alibi-of-key-head", "the ALiBi slope is indexed by the key head", {alibi_of_key_head}},
    {"sink-scaled", "the sink's logit is multiplied by the scale", {sink_scaled}},
    {"sink-outside-maximum",
     "the sink is left out of the maximum, so a high one overflows",
     {sink_outside_maximum}},
    {"sink-missing-from-lse", "the sink is left out of lse", {sink_missing_from_lse}},
};

constexpr Entry kSplitsLse[] = {
    {"base-2-merged-as-base-e",
     "splits of 128 keys give lse in base 2, which is merged as base e",
     {.fault = base_2_merged_as_base_e, .split_keys = 128}},
    {"sink-in-every-split",
     "the sink is counted once for each split of 128 keys",
     {.fault = sink_in_every_split, .split_keys = 128}},
    {"lse-base-ignored", "lse is in base e whatever `lse_base` says", {lse_base_ignored}},
    {"lse-empty-ignored",
     "an empty row's lse is -inf whatever `lse_empty` says",
     {lse_empty_ignored}},
};

constexpr Entry kPrecision[] = {
    {"output-summed-in-f16",
     "the output is accumulated in f16",
     {output_summed_in_f16},
     {.types = Types::f16, .contract = "strict"}},
    {"scores-in-bf16", "scores are rounded to bf16", {scores_in_bf16}, {.contract = "strict"}},
    {"tf32-claimed-as-f32",
     "operands are cut to TF32",
     {.rounds_operands = true, .tf32 = true},
     {.types = Types::f32, .contract = "strict"}},
    {"bf16-products-claimed-as-f32",
     "operands are rounded to bf16",
     {.rounds_operands = true, .bf16_products = true},
     {.types = Types::f32}},
    {"polynomial-exp2-claimed-as-f32",
     "the weights come from a cubic",
     {.polynomial_exp2 = true},
     {.types = Types::f32}},
    {"f16-subnormals-flushed",
     "f16 subnormals become 0",
     {.rounds_operands = true, .flushes_f16 = true},
     {.types = Types::f16}},
    {"prescaled-query-claimed-as-strict",
     "q is scaled, then rounded to the storage type",
     {.rounds_query = true},
     {.types = Types::half, .contract = "strict"}},
    {"lse-in-storage-type",
     "lse is rounded to the storage type",
     {lse_in_storage_type},
     {.types = Types::half, .contract = "strict"}},
    {"output-truncated",
     "the output is truncated, not rounded",
     {output_truncated},
     {.types = Types::half, .contract = "strict"}},
    {"faint-weights-flushed",
     "weights below 1e-4 of the largest are dropped",
     {faint_weights_flushed},
     {.contract = "strict"}},
    {"epsilon-in-denominator",
     "the denominator is too large by 0.01, or by 1e-4 in f32",
     {epsilon_in_denominator},
     {.contract = "strict"}},
};

constexpr Entry kLongContext[] = {
    {"long-context-tail-dropped",
     "from 32,768 keys on, the last 256 are dropped",
     {long_context_tail_dropped}},
    {"long-context-output-too-large",
     "from 32,768 keys on, the output is 10% too large",
     {long_context_output_too_large}},
};

constexpr Entry kHiddenNan[] = {
    {"hidden-values-times-zero",
     "hidden values are multiplied by a weight of 0",
     {hidden_values_times_zero},
     {.required = "hidden-nan"}},
    {"block-tail-times-zero",
     "values past kv_len, to the end of their block of 16, are multiplied by a weight of 0",
     {block_tail_times_zero},
     {.required = "unused-nan"}},
    {"mask-added-to-score",
     "the mask is added to the score, which leaves a NaN there",
     {mask_added_to_score},
     {.required = "hidden-nan"}},
};

constexpr Entry kRepeatability[] = {
    {"hidden-keys-nudge-maximum",
     "hidden keys move the maximum a little, which changes the rounding",
     {.fault = hidden_keys_nudge_maximum, .rounds_operands = true},
     {.required = "hidden-bits"}},
    {"tiles-follow-batch-size",
     "the tile size, and so the rounding, depends on the batch size",
     {tiles_follow_batch_size},
     {.required = "batch-invariance"}},
    {"tiles-vary-between-runs",
     "the tile size, and so the rounding, differs from run to run",
     {tiles_vary_between_runs},
     {.required = "determinism"}},
};

}  // namespace

std::vector<Group> softmax_faults() {
  return {
      {"softmax", "empty rows", kEmptyRows},        {"softmax", "maximum", kMaximum},
      {"softmax", "geometry", kGeometry},           {"softmax", "heads, strides", kHeadsStrides},
      {"softmax", "softcap, scale", kSoftcapScale}, {"softmax", "ALiBi, sinks", kAlibiSinks},
      {"softmax", "splits, lse", kSplitsLse},       {"softmax", "precision", kPrecision},
      {"softmax", "long context", kLongContext},    {"softmax", "hidden NaN", kHiddenNan},
      {"softmax", "repeatability", kRepeatability},
  };
}

}  // namespace attncheck::faults
