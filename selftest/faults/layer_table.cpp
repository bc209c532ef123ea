#include "selftest/faults/table.h"

namespace attncheck::faults {
namespace {

using enum Fault;

constexpr Entry kAxialLattice[] = {
    {"axial-absent-zeroed-only-at-first",
     "absent cells are zeroed only before the first axis",
     {absent_zeroed_only_at_first}},
    {"axial-pooling-over-time", "pooled features average over time too", {pooling_over_time}},
    {"axial-pooling-sums-absent",
     "pooling sums absent cells whatever `pooling` says",
     {pooling_sums_absent}},
    {"axial-pooling-counts-absent",
     "pooling divides by the number of all cells",
     {pooling_counts_absent}},
    {"axial-softmax-before-renormalizing",
     "the softmax includes absent keys, so present ones can underflow",
     {softmax_before_renormalizing}},
    {"axial-axes-in-ascending-order",
     "axes are contracted in ascending order whatever `axes` says",
     {axes_in_ascending_order}},
    {"axial-absent-cells-keep-mixer-output",
     "absent cells are not zeroed after the mixer",
     {absent_cells_keep_mixer_output}},
};

constexpr Entry kAxialHiddenNan[] = {
    {"axial-absent-times-zero",
     "absent cells are multiplied by 0",
     {absent_times_zero},
     {.required = "hidden-nan"}},
};

constexpr Entry kAxial[] = {
    {"axial-unbiased-variance", "LayerNorm divides by C - 1", {unbiased_variance}},
    {"axial-first-gamma-everywhere", "every kernel uses gamma.0", {first_gamma_everywhere}},
    {"axial-relu-without-leak", "the leaky gate has slope 0 below zero", {relu_without_leak}},
    {"axial-mixer-residual-optional",
     "residual=false also removes the mixer's residual",
     {mixer_residual_optional}},
    {"axial-linear-path-sees-all",
     "the hybrid mixer's linear path sees the future",
     {linear_path_sees_all}},
};

constexpr Entry kRmsnorm[] = {
    {"rmsnorm-epsilon-outside-root",
     "epsilon is added after the square root",
     {epsilon_outside_root}},
    {"rmsnorm-epsilon-ignored", "epsilon is always 1e-6", {epsilon_ignored}},
    {"rmsnorm-mean-over-padded-width",
     "past 32 channels, the mean divides by C rounded up to a multiple of 8",
     {mean_over_padded_width}},
    {"rmsnorm-squares-overflow-f16",
     "squares overflow as in f16",
     {squares_overflow_f16},
     {.types = Types::f16}},
};

constexpr Entry kSwiglu[] = {
    {"swiglu-gate-and-up-swapped", "silu is applied to the up projection", {gate_and_up_swapped}},
    {"swiglu-silu-overflows",
     "the sigmoid is exp(x) / (1 + exp(x)), which is NaN past 88",
     {silu_overflows}},
    {"swiglu-silu-cut-off", "silu is 0 below -10", {silu_cut_off}, {.types = Types::f32}},
    {"swiglu-channel-tail-dropped",
     "past 32 hidden channels, those after the last multiple of 8 are dropped",
     {channel_tail_dropped}},
};

constexpr Entry kFractal[] = {
    {"fractal-level-weights-not-normalized",
     "level weights are exp(logit) / N, which is right only for zero logits",
     {level_weights_not_normalized}},
    {"fractal-level-offsets-ignored",
     "the default offsets are used even when others are given",
     {level_offsets_ignored}},
    {"fractal-level-offsets-decay-slowly",
     "the default offsets have the exponent -n, not -2n",
     {level_offsets_decay_slowly}},
    {"fractal-elu1-cancels", "elu1 is (exp(x) - 1) + 1 in the storage type", {elu1_cancels}},
};

constexpr Entry kFractalLinearState[] = {
    {"fractal-states-ordered-by-head",
     "states are laid out by head and then by level",
     {states_ordered_by_head}},
    {"fractal-z-restarted", "S is carried over but z starts from 0", {z_restarted}},
};

constexpr Entry kFractalHiddenNan[] = {
    {"fractal-future-times-zero",
     "future tokens of a chunk are multiplied by a mask of 0",
     {future_times_zero},
     {.required = "hidden-nan"}},
};

constexpr Entry kHybrid[] = {
    {"hybrid-alpha-swapped", "the two paths' weights are swapped", {alpha_swapped}},
    {"hybrid-router-bias-dropped", "the router's bias is left out", {router_bias_dropped}},
    {"hybrid-linear-path-sees-all",
     "the linear path sums over every key whatever `linear_scope` says",
     {linear_path_sees_all}},
    {"hybrid-linear-path-ignores-mask",
     "the linear path is causal but ignores the mask",
     {linear_path_ignores_mask}},
    {"hybrid-mask-needs-softcap",
     "without a softcap, the softmax path ignores the mask",
     {mask_needs_softcap}},
    {"hybrid-softcap-drops-causal",
     "with a softcap and no mask, the softmax path is not causal",
     {softcap_drops_causal}},
    {"hybrid-empty-row-nan", "a fully masked row gives NaN", {empty_row_nan}},
    {"hybrid-past-ignored",
     "the past is returned in the present but never attended to",
     {past_ignored}},
    {"hybrid-always-top-left",
     "the softmax path's causal corner ignores the past",
     {always_top_left}},
    {"hybrid-positions-restart-after-past",
     "new tokens are rotated from position 0, not from P",
     {positions_restart_after_past}},
    {"hybrid-present-keys-unrotated",
     "present_k holds the new keys before rotation",
     {present_keys_unrotated}},
    {"hybrid-rope-base-ignored", "the RoPE base is always 10000", {rope_base_ignored}},
};

constexpr Entry kTransformerLayer[] = {
    {"transformer-layer-feed-forward-in-parallel",
     "the feed-forward block reads x, not the attention's result",
     {feed_forward_in_parallel}},
    {"transformer-layer-norm-weight-shared",
     "both norms use attn_norm.weight",
     {norm_weight_shared}},
    {"transformer-layer-norm-epsilon-too-large",
     "both norms use the epsilon 1e-5",
     {norm_epsilon_too_large}},
    {"transformer-layer-linear-path-sees-all",
     "the linear path sums over every key whatever `linear_scope` says",
     {linear_path_sees_all}},
};

}  // namespace

std::vector<Group> layer_faults() {
  return {
      {"axial", "lattice", kAxialLattice},
      {"axial", "hidden NaN", kAxialHiddenNan},
      {"axial", "layers", kAxial},
      {"rmsnorm", "layers", kRmsnorm},
      {"swiglu", "layers", kSwiglu},
      {"fractal", "layers", kFractal},
      {"fractal", "linear state", kFractalLinearState},
      {"fractal", "hidden NaN", kFractalHiddenNan},
      {"hybrid", "layers", kHybrid},
      {"transformer_layer", "layers", kTransformerLayer},
  };
}

}  // namespace attncheck::faults
