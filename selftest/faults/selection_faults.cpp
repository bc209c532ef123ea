#include "selftest/faults/selection.h"
#include "selftest/faults/table.h"

namespace attncheck::faults {
namespace {

struct LapseEntry {
  const char* name;
  const char* description;
  Lapse lapse;
};

constexpr LapseEntry kLapses[] = {
    {"index-negative-as-first", "a negative index is clamped to key 0",
     Lapse::negative_read_as_first_key},
    {"index-negative-from-end", "a negative index counts from the last key",
     Lapse::negative_read_from_the_end},
    {"index-only-minus-one", "only -1 is ignored, and other negative indices are clamped",
     Lapse::only_minus_one_ignored},
    {"index-list-ends-at-negative", "a list ends at its first negative entry",
     Lapse::list_ends_at_negative},
    {"index-zero-ignored", "index 0 is ignored like a negative one", Lapse::first_key_unlisted},
    {"index-last-of-2048-dropped", "the last entry of a list of 2,048 is dropped",
     Lapse::last_entry_dropped},
    {"index-tail-dropped", "entries after a list's last full tile of 64 are dropped",
     Lapse::list_tail_dropped},
    {"index-list-cut", "only 1,024 entries of a list are read", Lapse::long_list_cut},
    {"index-in-16-bits", "an index is held in 16 bits", Lapse::index_in_16_bits},
    {"index-lists-of-first-item", "every batch item reads the first one's lists",
     Lapse::lists_of_first_item},
    {"index-list-shared-by-pair", "two queries share the first one's list",
     Lapse::list_of_first_query_in_tile},
    {"index-taken-as-sorted", "a causal list ends at its first key of the future",
     Lapse::lists_taken_as_sorted},
    {"index-counted-in-pack", "an index counts from the start of the pack",
     Lapse::index_counted_in_pack},
    {"index-overrides-causality", "a listed key of the future is seen",
     Lapse::lists_override_causality},
    {"index-empty-list-sees-all", "a query without any listed key sees all",
     Lapse::empty_list_sees_all},
    {"blocks-transposed", "block_mask is read column by column", Lapse::blocks_transposed},
    {"blocks-of-first-head", "every head reads the first one's blocks",
     Lapse::blocks_of_first_head},
    {"blocks-of-key-head", "block_mask is indexed by the key head", Lapse::blocks_of_key_head},
    {"blocks-of-first-sequence", "every sequence reads the first one's blocks",
     Lapse::blocks_of_first_sequence},
    {"blocks-partial-dropped", "the last block of keys is dropped if it is partial",
     Lapse::partial_block_dropped},
    {"blocks-row-from-position", "the row of block_mask follows a query's position, not its index",
     Lapse::block_row_from_position},
    {"blocks-leak-next-key", "a block takes in the first key of the next",
     Lapse::block_leaks_next_key},
    {"blocks-override-causality", "a selected block is taken as full, also on the diagonal",
     Lapse::blocks_override_causality},
    {"chunk-as-window", "a chunk reaches back as a sliding window does", Lapse::chunk_as_window},
    {"chunk-from-row-index", "a query's chunk ignores `align`", Lapse::chunk_from_row_index},
    {"chunk-leaks-previous-key", "a chunk starts one key early", Lapse::chunk_leaks_previous_key},
    {"chunk-without-end", "only causality ends a chunk", Lapse::chunk_without_end},
    {"chunk-truncates-toward-zero", "a query before the first key falls into chunk 0",
     Lapse::chunk_truncates_toward_zero},
    {"chunk-counted-in-pack", "chunks count from the start of the pack",
     Lapse::chunk_counted_in_pack},
    {"chunk-long-ignored", "chunks of 4,096 keys or more are ignored", Lapse::long_chunk_ignored},
    {"slopes-of-first-sequence", "every sequence reads the first row of alibi_slopes",
     Lapse::slopes_of_first_sequence},
    {"lse-sinks-ignored", "lse includes the sink under lse_sinks=false", Lapse::lse_includes_sink},
    {"lse-sinks-drops-sink", "lse_sinks=false also takes the sink from out",
     Lapse::sink_left_out_of_out},
    {"backward-ignores-indices", "the backward pass sees the keys that are not listed",
     Lapse::backward_ignores_lists},
    {"backward-ignores-blocks", "the backward pass ignores block_mask",
     Lapse::backward_ignores_blocks},
    {"backward-ignores-chunks", "the backward pass ignores attention_chunk",
     Lapse::backward_ignores_chunks},
};

}  // namespace

std::vector<FaultyKernel> selection_faults() {
  std::vector<FaultyKernel> kernels;
  for (const LapseEntry& entry : kLapses) {
    const bool backward = entry.lapse >= Lapse::backward_ignores_lists;
    kernels.push_back(
        {.name = entry.name,
         .kind = backward ? kBackward : "selection",
         .description = entry.description,
         .variant = "softmax",
         .dtypes = {DType::f32, DType::f16, DType::bf16},
         .implementation = selecting_kernel({.name = entry.name, .summary = entry.description},
                                            entry.lapse, {}, backward)});
  }
  return kernels;
}

std::vector<ImplementationPtr> selection_controls() {
  const auto selecting = [](const char* name, const char* summary, const Quirks& quirks,
                            bool differentiates) {
    return selecting_kernel(
        {.name = name, .summary = summary, .contract = Contract::strict(), .keeps_promises = true},
        Lapse::none, quirks, differentiates);
  };
  return {
      selecting("selecting-splits",
                "selected keys in splits of 128, with rounded weights and the sink applied last",
                {.split_keys = 128, .rounds_operands = true}, /*differentiates=*/false),
      selecting("selecting-backward", "gradients over the selected keys, with rounded operands",
                {.rounds_operands = true}, /*differentiates=*/true)};
}

}  // namespace attncheck::faults
