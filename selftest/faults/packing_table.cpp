#include "selftest/faults/table.h"

namespace attncheck::faults {
namespace {

using enum Fault;

constexpr Entry kPackedSoftmax[] = {
    {"packed-keys-start-at-tile",
     "a sequence's keys start at a multiple of 16, inside the sequence before",
     {keys_start_at_tile}},
    {"packed-key-offsets-ignored",
     "with as many keys as queries in all, cu_seqlens also cuts the keys",
     {key_offsets_ignored}},
    {"packed-corner-top-left", "packed sequences ignore `align`", {packed_corner_top_left}},
    {"packed-first-taken-as-longest",
     "the grid covers only as many tiles as the first sequence has",
     {first_sequence_taken_as_longest}},
    {"packed-empty-sequence-ends-pack",
     "nothing after a sequence without queries is computed",
     {empty_sequence_ends_pack}},
};

constexpr Entry kPackedLinear[] = {
    {"linear-state-crosses-sequences",
     "without initial states, a sequence starts from the final state of the one before",
     {state_crosses_sequences}},
    {"linear-sequences-share-first-state",
     "every sequence starts from the first one's initial state",
     {sequences_share_first_state}},
};

constexpr Entry kPackedDelta[] = {
    {"delta-state-crosses-sequences",
     "without initial states, a sequence starts from the final state of the one before",
     {state_crosses_sequences}},
    {"delta-sequences-share-first-state",
     "every sequence starts from the first one's initial state",
     {sequences_share_first_state}},
    {"delta-empty-sequence-loses-state",
     "an empty sequence returns a zero state",
     {empty_sequence_loses_state}},
};

}  // namespace

std::vector<Group> packing_faults() {
  return {{"softmax", "packing", kPackedSoftmax},
          {"linear", "packing", kPackedLinear},
          {"gated_delta", "packing", kPackedDelta}};
}

}  // namespace attncheck::faults
