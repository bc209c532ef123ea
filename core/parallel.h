#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

namespace attncheck {

// Runs body(0) to body(count - 1) on OpenMP's threads, and rethrows the first exception.
// Inside another parallel loop it runs on the calling thread.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);

// From now on, the calling thread's loops throw once the flag is set.
void cancel_loops_when(const std::atomic<bool>* flag);

int thread_count();
void set_thread_count(int threads);

}  // namespace attncheck
