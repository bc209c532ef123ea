#pragma once

#include <cstdint>
#include <functional>

namespace attncheck {

// Calls `task` for 0..count-1 in any order. `work` is the rough number of multiply-adds in all:
// small jobs stay on the calling thread. A task's exception is thrown again here.
void parallel_for(int64_t count, double work, const std::function<void(int64_t)>& task);

// The same for tasks of equal cost. Each thread takes one run of them, so that passes over the
// same memory find it in their own core's cache.
void parallel_runs(int64_t count, double work, const std::function<void(int64_t)>& task);

}  // namespace attncheck
