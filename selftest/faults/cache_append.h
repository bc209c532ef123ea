#pragma once

#include "core/problem.h"

namespace attncheck::faults {

// cache_append_table.cpp describes each.
enum class Slip {
  none,
  negative_wraps,
  negative_clamped,
  only_minus_one_skipped,
  stops_at_padding,
  slot_zero_skipped,
  offset_masked,
  page_size_assumed,
  page_kept_for_tile,
  slot_in_16_bits,
  page_in_16_bits,
  slots_before_heads,
  values_skipped,
  values_as_wide_as_keys,
  channel_tail_dropped,
  store_spills,
  new_page_cleared,
  one_block_of_threads,
  one_grid_of_tokens,
  token_strides_ignored,
  blended,
  zero_added,
  through_f16,
  stale_nan_rewritten,
};

void append_with(Slip slip, const Problem& problem, const TensorMap& outputs);

}  // namespace attncheck::faults
