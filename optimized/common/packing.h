// Packed sequences, as one call of a kernel for each.
#pragma once

#include "core/implementation.h"

namespace attncheck {

// A kernel that also takes cu_seqlens. The kernel inside sees only plain problems, and paged ones
// whole, because their sequences share the pools.
Kernel by_sequence(Kernel kernel);

}  // namespace attncheck
