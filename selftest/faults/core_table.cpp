#include "selftest/faults/table.h"

namespace attncheck::faults {
namespace {

using enum Fault;

constexpr Entry kLinearState[] = {
    {"linear-state-only-for-one-token",
     "the initial state is honoured only when L is at most 1",
     {state_only_for_one_token}},
    {"linear-z-restarted", "S is carried over but z starts from 0", {z_restarted}},
    {"linear-empty-call-clears-state",
     "a call with no tokens returns a zero state",
     {empty_call_clears_state}},
    {"linear-square-state-transposed",
     "the initial state is read transposed when D equals Dv",
     {square_state_transposed}},
    {"linear-short-chunk-missing-from-state",
     "past 32 tokens, a short last chunk is missing from the final state",
     {short_chunk_missing_from_state}},
    {"linear-chunk-padding-enters-state",
     "past 32 tokens, the features of the last chunk's padding are added to z",
     {chunk_padding_enters_state}},
    {"linear-own-token-left-out",
     "the current token is left out of its own sum",
     {own_token_left_out}},
    {"linear-global-sum-stops-at-chunk",
     "without causality, a token still sees no later chunk of 32",
     {global_sum_stops_at_chunk}},
    {"linear-state-updated-in-place",
     "state_s is overwritten with the final state",
     {state_updated_in_place}},
};

constexpr Entry kLinearFeatures[] = {
    {"linear-elu1-cancels", "elu1 is (exp(x) - 1) + 1 in the storage type", {elu1_cancels}},
    {"linear-elu1-blends-branches",
     "elu1 multiplies its unused branch by 0, which is NaN past 88",
     {elu1_blends_branches}},
    {"linear-offset-on-queries-only", "the offset is not added to k", {offset_on_queries_only}},
    {"linear-scale-assumed-to-cancel",
     "the scale is left out whenever the output is normalized",
     {scale_assumed_to_cancel}},
    {"linear-guard-without-abs",
     "the guard also zeroes negative denominators",
     {guard_without_abs}},
    // In f16, a correct kernel's weights may underflow long before either threshold.
    {"linear-guard-too-eager",
     "the guard's threshold is 1e-6",
     {guard_too_eager},
     {.types = Types::wide_range}},
    {"linear-guard-missing",
     "tiny denominators are not guarded",
     {guard_missing},
     {.types = Types::wide_range}},
    {"linear-epsilon-as-floor",
     "epsilon is a floor under the denominator, not a term of it",
     {epsilon_as_floor}},
};

constexpr Entry kLinearPrecision[] = {
    {"linear-state-in-storage-type",
     "S is rounded to the storage type after each chunk",
     {state_in_storage_type},
     {.types = Types::half, .contract = "strict"}},
};

constexpr Entry kLinearHiddenNan[] = {
    {"linear-future-times-zero",
     "future tokens of a chunk are multiplied by a mask of 0",
     {future_times_zero},
     {.required = "hidden-nan"}},
};

constexpr Entry kRope[] = {
    {"rope-other-pairing", "halves and interleaved pairs are confused", {other_pairing}},
    {"rope-offset-ignored", "position_offset is ignored", {offset_ignored}},
    {"rope-offset-ignored-with-positions",
     "position_offset is ignored when positions are given",
     {offset_ignored_with_positions}},
    {"rope-positions-of-first-item",
     "every batch item uses the first item's positions",
     {positions_of_first_item}},
    {"rope-angles-in-storage-type",
     "angles are rounded to the storage type",
     {angles_in_storage_type},
     {.types = Types::half}},
    {"rope-positions-in-f16",
     "positions are held in f16, which is exact up to 2,048",
     {positions_in_f16}},
    {"rope-table-ends-at-4096",
     "positions past the table's 4,096 rows use its last row",
     {table_ends_at_4096}},
    {"rope-frequencies-from-head-size",
     "frequencies come from D, not from rotary_dim",
     {frequencies_from_head_size}},
    {"rope-unrotated-channels-unwritten",
     "channels past rotary_dim are never written",
     {unrotated_channels_unwritten}},
};

constexpr Entry kAxialContractLattice[] = {
    {"axial-contract-axis-folded-without-moving",
     "from rank 3 on, lines are cut from memory without moving the axis last",
     {axis_folded_without_moving}},
    {"axial-contract-kernels-of-first-frame",
     "every batch item and time step uses the first one's kernels",
     {kernels_of_first_frame}},
    {"axial-contract-guard-absolute",
     "the cancellation guard is an absolute 1e-6",
     {guard_absolute}},
    {"axial-contract-guard-without-abs",
     "the cancellation guard also fires on negative sums",
     {guard_without_abs}},
    {"axial-contract-guard-counts-absent-cells",
     "the cancellation guard's magnitude includes absent cells",
     {guard_counts_absent_cells}},
    {"axial-contract-dead-line-nan",
     "the guard's comparison is strict, so a line with no present cell gives NaN",
     {dead_line_nan}},
    {"axial-contract-full-mask-taken-as-none",
     "an all-true `valid` skips the normalization",
     {full_mask_taken_as_none}},
};

constexpr Entry kAxialContractHiddenNan[] = {
    {"axial-contract-absent-times-zero",
     "absent cells are multiplied by 0",
     {absent_times_zero},
     {.required = "hidden-nan"}},
};

}  // namespace

std::vector<Group> core_faults() {
  return {
      {"linear", "linear state", kLinearState},
      {"linear", "linear features", kLinearFeatures},
      {"linear", "precision", kLinearPrecision},
      {"linear", "hidden NaN", kLinearHiddenNan},
      {"rope", "RoPE", kRope},
      {"axial_contract", "lattice", kAxialContractLattice},
      {"axial_contract", "hidden NaN", kAxialContractHiddenNan},
  };
}

}  // namespace attncheck::faults
