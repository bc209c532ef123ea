#include "selftest/faults/table.h"

namespace attncheck::faults {
namespace {

using enum Fault;

constexpr Entry kDeltaDecay[] = {
    {"delta-decay-ratio-overflows",
     "a decay is exp(G_i) times exp(-G_j), which overflows once a chunk's sum is below -89",
     {decay_ratio_overflows}},
    {"delta-decay-masked-after-exp",
     "decays toward the past overflow before the causal mask multiplies them by 0",
     {decay_masked_after_exp}},
    {"delta-decay-after-update",
     "a token's decay also acts on its own write",
     {decay_after_update}},
    {"delta-decay-of-first-channel",
     "every channel takes the first one's decay",
     {decay_of_first_channel}},
    {"delta-decay-clamped", "log-decays are clamped at -5", {decay_clamped}},
    {"delta-short-chunk-does-not-decay",
     "a short last chunk reads the state's decay from its padding",
     {short_chunk_does_not_decay}},
};

constexpr Entry kDeltaRule[] = {
    {"delta-correction-before-decay",
     "the correction reads the state as it was before the chunk's decays",
     {correction_before_decay}},
    {"delta-overlaps-undecayed",
     "the keys' overlaps within a chunk lack their decay",
     {overlaps_undecayed}},
    {"delta-beta-on-values-only", "beta scales v but not the correction", {beta_on_values_only}},
    {"delta-beta-clamped", "beta is clamped at 1", {beta_clamped}},
    {"delta-divides-by-beta", "a beta of 0 gives NaN, as when it is divided by", {divides_by_beta}},
    {"delta-keys-normalized", "keys are scaled to unit length unasked", {keys_normalized}},
    {"delta-inverse-by-squaring",
     "the chunk's inverse is a product of powers, which cancel when keys are alike",
     {inverse_by_squaring}},
    {"delta-inverse-series-cut",
     "the chunk's inverse is the first 8 terms of its series",
     {inverse_series_cut}},
    {"delta-inverse-block-diagonal",
     "the chunk's inverse lacks the block between its halves",
     {inverse_block_diagonal}},
};

constexpr Entry kDeltaState[] = {
    {"delta-own-token-left-out", "a token reads the state without its write", {own_token_left_out}},
    {"delta-state-only-for-one-token",
     "the initial state is honoured only when L is at most 1",
     {state_only_for_one_token}},
    {"delta-square-state-transposed",
     "the initial state is read transposed when D equals Dv",
     {square_state_transposed}},
    {"delta-key-head-modulo", "query head h reads key head h mod H", {key_head_modulo}},
    {"delta-scale-from-value-head", "the default scale comes from Dv", {scale_from_value_head}},
};

constexpr Entry kDeltaPrecision[] = {
    {"delta-decay-sums-in-storage-type",
     "a chunk's running sums of log-decays are rounded to the storage type",
     {decay_sums_in_storage_type},
     {.types = Types::half}},
    {"delta-decay-factors-in-storage-type",
     "each token's decay factor is rounded to the storage type",
     {decay_factors_in_storage_type},
     {.types = Types::half}},
    {"delta-state-in-storage-type",
     "S is rounded to the storage type after each chunk",
     {state_in_storage_type},
     {.types = Types::half, .contract = "strict"}},
    {"delta-tf32-operands",
     "f32 operands are cut to TF32",
     {.rounds_operands = true, .tf32 = true},
     {.types = Types::f32}},
};

constexpr Entry kDeltaHiddenNan[] = {
    {"delta-future-times-zero",
     "future tokens of a chunk are multiplied by a mask of 0",
     {future_times_zero},
     {.required = "hidden-nan"}},
};

constexpr Entry kDeltaValueHeads[] = {
    {"delta-value-heads-tiled", "value head h reads key head h mod H", {value_heads_tiled}},
    {"delta-value-group-always-two",
     "each key head serves two value heads, however many there are",
     {value_group_taken_as_two}},
    {"delta-decay-of-key-head", "log_decay is indexed by the key head", {decay_of_key_head}},
    {"delta-beta-of-key-head", "beta is indexed by the key head", {beta_of_key_head}},
    {"delta-state-of-key-head",
     "the initial state is indexed by the key head",
     {state_of_key_head}},
    {"delta-wide-beta-misread",
     "the bytes of an f32 beta are read in the type of q",
     {wide_beta_read_as_storage_type},
     {.types = Types::half}},
};

constexpr Entry kDeltaNorm[] = {
    {"delta-qk-norm-ignored", "qk_norm is ignored", {qk_norm_ignored}},
    {"delta-queries-not-normalized", "qk_norm leaves q as it is", {queries_not_normalized}},
    {"delta-norm-without-epsilon", "a row of zeros is divided by 0", {norm_without_epsilon}},
    {"delta-norm-epsilon-outside-root",
     "the epsilon is added to the length, not to its square",
     {epsilon_outside_root}},
    {"delta-norm-by-mean-square", "q is divided by its root mean square", {norm_by_mean_square}},
    {"delta-norm-takes-scale-away", "q is scaled before it is normalized", {norm_takes_scale_away}},
    {"delta-norm-of-first-channels",
     "a row's length comes from its first 64 channels",
     {norm_of_first_channels}},
    {"delta-norm-squares-in-f16",
     "the sum of squares is held in f16, and overflows",
     {norm_squares_in_f16}},
};

constexpr Entry kDeltaSpecialtyBackward[] = {
    {"delta-backward-norm-constant",
     "the lengths of q and k are taken as constants",
     {root_held_constant}},
    {"delta-backward-norm-without-epsilon",
     "the slope of the norm is worked out without epsilon",
     {backward_without_epsilon}},
    {"delta-backward-value-heads-not-summed",
     "only the first value head of a group reaches grad.q and grad.k",
     {value_heads_not_summed}},
};

}  // namespace

std::vector<Group> gated_delta_faults() {
  return {
      {"gated_delta", "decay", kDeltaDecay},
      {"gated_delta", "delta rule", kDeltaRule},
      {"gated_delta", "linear state", kDeltaState},
      {"gated_delta", "precision", kDeltaPrecision},
      {"gated_delta", "hidden NaN", kDeltaHiddenNan},
      of_specialties("gated_delta", "value heads and types", kDeltaValueHeads),
      of_specialties("gated_delta", "qk_norm", kDeltaNorm),
      of_specialties("gated_delta", kBackward, kDeltaSpecialtyBackward),
  };
}

}  // namespace attncheck::faults
