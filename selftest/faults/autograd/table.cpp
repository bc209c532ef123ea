#include "selftest/faults/table.h"

namespace attncheck::faults {
namespace {

using enum Fault;

constexpr Entry kDeltaBackward[] = {
    {"delta-backward-stops-at-chunk",
     "the state's gradient is not passed from one chunk of 32 tokens to the one before",
     {state_gradient_stops_at_chunk}},
    {"delta-backward-decay-slope-dropped",
     "grad.log_decay is the gradient of the decay, not of its logarithm",
     {decay_slope_dropped}},
    {"delta-backward-correction-missing-from-k",
     "grad.k lacks the term of the correction",
     {correction_missing_from_grad_k}},
    {"delta-backward-correction-missing-from-beta",
     "grad.beta lacks the term of the correction",
     {correction_missing_from_grad_beta}},
    {"delta-backward-group-not-summed",
     "only the first query head of a group reaches the state's gradient",
     {group_not_summed}},
    {"delta-backward-state-dropped", "grad.state_s is 0", {initial_state_held_constant}},
    {"delta-backward-grad-q-unscaled", "grad.q lacks the scale", {grad_q_unscaled}},
};

constexpr Entry kRopeBackward[] = {
    {"rope-backward-turns-onward",
     "the gradient is rotated onward, not back",
     {gradient_rotated_onward}},
    {"rope-backward-ignores-offset",
     "the backward pass ignores position_offset",
     {backward_ignores_offset}},
    {"rope-backward-unrotated-dropped",
     "the channels past rotary_dim get no gradient",
     {unrotated_channels_get_no_gradient}},
};

constexpr Entry kAxialContractBackward[] = {
    {"contract-backward-kernel-transposed",
     "grad.kernel is transposed",
     {kernel_gradient_transposed}},
    {"contract-backward-kernel-not-summed",
     "the gradient of a shared kernel comes from the first line alone",
     {shared_kernel_not_summed}},
    {"contract-backward-divisor-constant",
     "the divisor of a masked line is taken as a constant",
     {divisor_held_constant}},
};

constexpr Entry kRmsnormBackward[] = {
    {"rmsnorm-backward-root-constant",
     "the root mean square is taken as a constant",
     {root_held_constant}},
    {"rmsnorm-backward-without-epsilon",
     "the slope of the root is worked out without epsilon",
     {backward_without_epsilon}},
    {"rmsnorm-backward-last-rows-dropped",
     "past 16 rows, a short last tile adds nothing to grad.weight",
     {last_rows_missing_from_weight}},
};

constexpr Entry kSwigluBackward[] = {
    {"swiglu-backward-slope-is-sigmoid",
     "the slope of silu is taken to be the sigmoid alone",
     {silu_slope_is_sigmoid}},
    {"swiglu-backward-up-path-dropped",
     "grad.x lacks the term of the up projection",
     {up_path_missing_from_grad_x}},
};

constexpr Entry kFractalBackward[] = {
    {"fractal-backward-denominator-constant",
     "each level's denominator is taken as a constant",
     {divisor_held_constant}},
    {"fractal-backward-level-total-constant",
     "the total of the levels' weights is taken as a constant",
     {softmax_total_held_constant}},
    {"fractal-backward-states-dropped",
     "the initial states get no gradient",
     {initial_state_held_constant}},
};

constexpr Entry kHybridBackward[] = {
    {"hybrid-backward-router-dropped",
     "grad.x lacks the router's term",
     {router_missing_from_grad_x}},
    {"hybrid-backward-past-dropped", "the past gets no gradient", {past_held_constant}},
    {"hybrid-backward-cap-slope-dropped",
     "the derivative of the softcap is left out",
     {cap_slope_dropped}},
};

constexpr Entry kTransformerBackward[] = {
    {"transformer-backward-residual-dropped",
     "grad.x lacks the first residual's term",
     {residual_passes_no_gradient}},
    {"transformer-backward-roots-constant",
     "both norms take their root mean square as a constant",
     {root_held_constant}},
};

constexpr Entry kAxialBackward[] = {
    {"axial-backward-norm-mean-constant",
     "LayerNorm takes its mean as a constant",
     {norm_mean_held_constant}},
    {"axial-backward-pool-constant",
     "no gradient passes through the pooled features",
     {pool_held_constant}},
};

}  // namespace

std::vector<Group> autograd_faults() {
  return {{"gated_delta", kBackward, kDeltaBackward},
          {"rope", kBackward, kRopeBackward},
          {"axial_contract", kBackward, kAxialContractBackward},
          {"rmsnorm", kBackward, kRmsnormBackward},
          {"swiglu", kBackward, kSwigluBackward},
          {"fractal", kBackward, kFractalBackward},
          {"hybrid", kBackward, kHybridBackward},
          {"transformer_layer", kBackward, kTransformerBackward},
          {"axial", kBackward, kAxialBackward}};
}

}  // namespace attncheck::faults
