// Kernels for softmax's specialties: lists of keys, block masks, chunks, slopes for each sequence,
// and an lse without the sink.
#pragma once

#include <vector>

#include "selftest/faults/catalogue.h"
#include "selftest/faults/quirks.h"

namespace attncheck::faults {

enum class Lapse {
  none,
  negative_read_as_first_key,
  negative_read_from_the_end,
  only_minus_one_ignored,
  list_ends_at_negative,
  first_key_unlisted,
  last_entry_dropped,
  list_tail_dropped,
  long_list_cut,
  index_in_16_bits,
  lists_of_first_item,
  list_of_first_query_in_tile,
  lists_taken_as_sorted,
  index_counted_in_pack,
  lists_override_causality,
  empty_list_sees_all,
  blocks_transposed,
  blocks_of_first_head,
  blocks_of_key_head,
  blocks_of_first_sequence,
  partial_block_dropped,
  block_row_from_position,
  block_leaks_next_key,
  blocks_override_causality,
  chunk_as_window,
  chunk_from_row_index,
  chunk_leaks_previous_key,
  chunk_without_end,
  chunk_truncates_toward_zero,
  chunk_counted_in_pack,
  long_chunk_ignored,
  slopes_of_first_sequence,
  lse_includes_sink,
  sink_left_out_of_out,
  backward_ignores_lists,
  backward_ignores_blocks,
  backward_ignores_chunks,
};

// It turns each sequence's selection into a mask, for the plain kernel with these quirks.
ImplementationPtr selecting_kernel(Traits traits, Lapse lapse, const Quirks& quirks,
                                   bool differentiates);

std::vector<FaultyKernel> selection_faults();
std::vector<ImplementationPtr> selection_controls();

}  // namespace attncheck::faults
