// The properties of --large. Each makes its big calls from a small subject, so a counterexample
// stays small.
#pragma once

#include <string>

#include "properties/checks/trial.h"

namespace attncheck {

// What CUDA allows along a grid's second and third axes, and what 16 bits count.
inline constexpr int64_t kLargestGrid = 65'535;

// Each axis of each input in turn gets a stride that takes its offsets past 2^31, and then 2^32.
Check large_offsets(Subject& subject);

// Batch items, heads, their product, packed sequences and tiles of rows, each past 65,535.
Check large_grids(Subject& subject);

// What they may take, to be said before the first case.
std::string describe_large_memory();

}  // namespace attncheck
