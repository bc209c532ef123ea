// What the pools of a paged cache hold, in the slots that are in use and in those that are not.
#pragma once

#include "core/presentations/pager.h"

namespace attncheck {

// The inputs of a plain problem as a kernel gets them, with its keys and values in `pages` pages.
// Throws Unsupported if those would not fit in memory.
TensorMap in_pools(const Problem& plain, const PageTable& table, int64_t pages,
                   Paging::Stale stale);

}  // namespace attncheck
