#include "properties/faults/table.h"

namespace attncheck::faults {
namespace {

using enum Fault;

constexpr Entry kSoftmaxBackward[] = {
    {"softmax-backward-ignores-causal", "the backward pass ignores causal", {backward_not_causal}},
    {"softmax-backward-top-left",
     "the backward pass always takes the top left corner",
     {backward_top_left}},
    {"softmax-backward-ignores-kv-len",
     "the backward pass sees the keys past kv_len",
     {backward_ignores_kv_len}},
    {"softmax-backward-window-too-narrow",
     "the backward pass has one key less in its left window",
     {backward_window_too_narrow}},
    {"softmax-backward-without-alibi",
     "the recomputed scores lack ALiBi",
     {backward_without_alibi}},
    {"softmax-backward-misreads-lse-base",
     "an lse in base 2 is read as base e",
     {backward_misreads_lse_base}},
    {"softmax-backward-lse-rounded",
     "the weights are recomputed from an lse in the storage type",
     {backward_lse_in_storage_type},
     {Types::half, "strict"}},
    {"softmax-backward-empty-row-nan",
     "a row with no visible key gets NaN in grad.q",
     {backward_empty_row_nan}},
    {"softmax-backward-mean-dropped",
     "the row's mean is not subtracted from the weights' gradients",
     {mean_dropped}},
    {"softmax-backward-mean-of-64-channels",
     "that mean is taken over the first 64 channels",
     {mean_of_first_channels}},
    {"softmax-backward-cap-slope-dropped",
     "the derivative of the softcap is left out",
     {cap_slope_dropped}},
    {"softmax-backward-group-not-summed",
     "the query heads of a group overwrite each other's grad.k and grad.v",
     {group_not_summed}},
    {"softmax-backward-grad-k-unscaled", "grad.k lacks the scale", {grad_k_unscaled}},
    {"softmax-backward-last-query-tile-dropped",
     "past 64 queries, a short last tile adds nothing to grad.k and grad.v",
     {last_query_tile_dropped}},
    {"softmax-backward-late-diagonal-skipped",
     "from key 256 on, the first key of each tile gets nothing from its own query",
     {late_diagonal_skipped}},
    {"softmax-backward-padding-unwritten",
     "grad.k is not written past kv_len",
     {padding_gradients_unwritten}},
    {"softmax-backward-sink-dropped", "grad.sinks is 0", {sink_gradient_dropped}},
    {"softmax-backward-bias-overwritten",
     "the gradient of a broadcast bias is stored, not summed",
     {bias_gradient_overwritten}},
    {"softmax-backward-strides-ignored",
     "a transposed grad_out is read as contiguous",
     {grad_out_strides_ignored}},
    {"softmax-backward-order-varies",
     "grad.q is summed in another order in each run",
     {grad_q_order_varies},
     {Types::f32, "fused", "determinism"}},
    {"softmax-backward-padding-times-zero",
     "a key past kv_len enters grad.q with the factor 0",
     {padding_keys_times_zero},
     {Types::all, "fused", "hidden-nan"}},
};

constexpr Entry kLinearBackward[] = {
    {"linear-backward-denominator-missing-from-k",
     "the denominator's term is missing from grad.k",
     {denominator_missing_from_grad_k}},
    {"linear-backward-denominator-missing-from-q",
     "the denominator's term is missing from grad.q",
     {denominator_missing_from_grad_q}},
    {"linear-backward-ignores-causal", "the backward pass ignores causal", {backward_not_causal}},
    {"linear-backward-always-causal",
     "the backward pass is causal even where the forward pass is not",
     {backward_always_causal}},
    {"linear-backward-skips-own-token",
     "a key gets nothing from its own token's query",
     {backward_skips_own_token}},
    {"linear-backward-skips-short-chunk",
     "past 32 tokens, a short last chunk passes nothing back",
     {backward_skips_short_chunk}},
    {"linear-backward-ignores-state",
     "grad.q lacks the initial state's term",
     {grad_q_ignores_state}},
    {"linear-backward-grad-q-unscaled", "grad.q lacks the scale", {grad_q_unscaled}},
    {"linear-backward-z-dropped", "grad.state_z is 0", {grad_z_dropped}},
    {"linear-backward-slope-without-offset",
     "elu1's derivative is taken without the offset",
     {slope_without_offset}},
};

}  // namespace

std::vector<Group> backward_faults() {
  return {{"softmax", kBackward, kSoftmaxBackward}, {"linear", kBackward, kLinearBackward}};
}

}  // namespace attncheck::faults
