// Softmax attention's keys and values in pools of pages.
#pragma once

#include "core/presentations/pager.h"
#include "core/presentations/presentation.h"

namespace attncheck {

// In bytes. A kernel gets copies of its inputs, and of a larger pool only the pages in use,
// renumbered.
inline constexpr int64_t kLargestCopiedPool = int64_t{1} << 30;

const Presentation& paged_cache();

// The decisions that a problem which was read from a paged cache shows.
Paging paging_of(const Problem& plain);

}  // namespace attncheck
