// Faults that only values at the edges of what models and training produce show.
#include "selftest/faults/table.h"

namespace attncheck::faults {
namespace {

using enum Fault;

constexpr Entry kSoftmaxValues[] = {
    {"lowest-score-times-log2e",
     "scores are multiplied by log2(e), which overflows at a bias of finfo.min",
     {lowest_score_times_log2e},
     {.types = Types::wide_range}},
    {"scale-sign-lost",
     "the scale is taken as positive, as when its root goes into both q and k",
     {scale_sign_lost}},
    {"values-held-in-f16", "v passes through f16", {values_held_in_f16}, {.types = Types::bf16}},
    {"values-saturate",
     "v is clamped to f16's range",
     {values_saturate},
     {.types = Types::wide_range}},
    {"keys-held-in-f16", "k passes through f16", {keys_held_in_f16}, {.types = Types::bf16}},
    {"zero-keys-taken-as-padding", "a key of zeros is hidden", {zero_keys_taken_as_padding}},
};

constexpr Entry kLinearValues[] = {
    {"linear-values-held-in-f16",
     "v passes through f16",
     {values_held_in_f16},
     {.types = Types::bf16}},
};

constexpr Entry kDeltaValues[] = {
    {"delta-keys-clipped", "keys longer than 1 are scaled to unit length", {keys_clipped}},
    {"delta-scale-sign-lost", "the scale is taken as positive", {scale_sign_lost}},
    {"delta-values-held-in-f16",
     "v passes through f16",
     {values_held_in_f16},
     {.types = Types::bf16}},
};

constexpr Entry kRopeValues[] = {
    {"rope-positions-wrap", "positions are held in 19 bits", {positions_wrap, 1 << 19}},
    {"rope-values-held-in-f16",
     "x passes through f16",
     {values_held_in_f16},
     {.types = Types::bf16}},
};

constexpr Entry kAxialContractValues[] = {
    {"axial-contract-values-held-in-f16",
     "x passes through f16",
     {values_held_in_f16},
     {.types = Types::bf16}},
};

constexpr Entry kRmsnormValues[] = {
    {"rmsnorm-values-held-in-f16",
     "x passes through f16",
     {values_held_in_f16},
     {.types = Types::bf16}},
};

constexpr Entry kSoftmaxBackwardValues[] = {
    {"softmax-backward-grad-out-in-f16",
     "grad_out passes through f16",
     {grad_out_held_in_f16},
     {.types = Types::bf16}},
    {"softmax-backward-grad-out-saturates",
     "grad_out is clamped to f16's range",
     {grad_out_saturates},
     {.types = Types::wide_range}},
};

constexpr Entry kLinearBackwardValues[] = {
    {"linear-backward-grad-out-in-f16",
     "grad_out passes through f16",
     {grad_out_held_in_f16},
     {.types = Types::bf16}},
};

constexpr Entry kDeltaBackwardValues[] = {
    {"delta-backward-grad-out-in-f16",
     "grad_out passes through f16",
     {grad_out_held_in_f16},
     {.types = Types::bf16}},
};

constexpr Entry kRmsnormBackwardValues[] = {
    {"rmsnorm-backward-grad-out-in-f16",
     "grad_out passes through f16",
     {grad_out_held_in_f16},
     {.types = Types::bf16}},
};

constexpr Entry kHybridBackwardValues[] = {
    {"hybrid-backward-grad-out-in-f16",
     "grad_out passes through f16",
     {grad_out_held_in_f16},
     {.types = Types::bf16}},
};

constexpr Entry kSoftmaxNan[] = {
    {"nan-loaded-as-zero",
     "a NaN in v is read as 0",
     {nan_loaded_as_zero},
     {.required = "visible-nan"}},
    {"nan-stored-as-zero",
     "a NaN result is stored as 0",
     {nan_stored_as_zero},
     {.required = "visible-nan"}},
};

constexpr Entry kLinearNan[] = {
    {"linear-nan-stored-as-zero",
     "a NaN result is stored as 0",
     {nan_stored_as_zero},
     {.required = "visible-nan"}},
};

constexpr Entry kDeltaNan[] = {
    {"delta-nan-stored-as-zero",
     "a NaN result is stored as 0",
     {nan_stored_as_zero},
     {.required = "visible-nan"}},
};

constexpr Entry kRopeNan[] = {
    {"rope-nan-stored-as-zero",
     "a NaN result is stored as 0",
     {nan_stored_as_zero},
     {.required = "visible-nan"}},
};

constexpr Entry kRmsnormNan[] = {
    {"rmsnorm-nan-stored-as-zero",
     "a NaN result is stored as 0",
     {nan_stored_as_zero},
     {.required = "visible-nan"}},
};

constexpr Entry kHybridNan[] = {
    {"hybrid-nan-stored-as-zero",
     "a NaN result is stored as 0",
     {nan_stored_as_zero},
     {.required = "visible-nan"}},
};

}  // namespace

std::vector<Group> real_value_faults() {
  return {
      {"softmax", "real values", kSoftmaxValues},
      {"linear", "real values", kLinearValues},
      {"gated_delta", "real values", kDeltaValues},
      {"rope", "real values", kRopeValues},
      {"axial_contract", "real values", kAxialContractValues},
      {"rmsnorm", "real values", kRmsnormValues},
      {"softmax", "visible NaN", kSoftmaxNan},
      {"linear", "visible NaN", kLinearNan},
      {"gated_delta", "visible NaN", kDeltaNan},
      {"rope", "visible NaN", kRopeNan},
      {"rmsnorm", "visible NaN", kRmsnormNan},
      {"hybrid", "visible NaN", kHybridNan},
      {"softmax", kBackward, kSoftmaxBackwardValues},
      {"linear", kBackward, kLinearBackwardValues},
      {"gated_delta", kBackward, kDeltaBackwardValues},
      {"rmsnorm", kBackward, kRmsnormBackwardValues},
      {"hybrid", kBackward, kHybridBackwardValues},
  };
}

}  // namespace attncheck::faults
