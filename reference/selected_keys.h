// Which keys `indices`, `block_mask` and the mods leave to a few queries. Memory grows with the
// keys alone.
#pragma once

#include <cstdint>
#include <vector>

#include "core/problem.h"
#include "core/slicing.h"

namespace attncheck::reference {

// [queries, Lk], with 1 where a key is selected. Empty if the problem selects nothing.
std::vector<uint8_t> selected_keys(const Problem& problem, int64_t b, int64_t h, Range queries);

// The keys in the chunk of a position, which may be negative.
inline Range chunk_around(int64_t position, int64_t chunk) {
  const int64_t first = position - (position % chunk + chunk) % chunk;
  return {first, first + chunk};
}

// The row of `alibi_slopes` that a batch item reads.
inline int64_t slope_row(const Problem& problem, int64_t b) {
  const Tensor* slopes = problem.find("alibi_slopes");
  return slopes != nullptr && slopes->rank() == 2 ? b : 0;
}

}  // namespace attncheck::reference
