// How attention is cut into tasks for the threads. No result depends on their number.
#pragma once

#include <vector>

#include "optimized/simd/attention.h"

namespace attncheck::simd {

// Up to half a vector of queries, the decode path runs its vectors along the channels instead.
inline constexpr int64_t kMostDecodeQueries = kLanes / 2;

struct AttentionTask {
  // They have the same queries of one sequence, and take turns at each tile of keys.
  std::vector<QueryBlock> blocks;
  int64_t first_key;
  int64_t end_key;
  // Its place among the tasks that split these blocks' keys, which are listed in a row.
  int64_t span;
  int64_t spans;
};

std::vector<AttentionTask> tasks_for(const Attention& attention);

}  // namespace attncheck::simd
