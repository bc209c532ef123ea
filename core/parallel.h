#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <stdexcept>

namespace attncheck {

// Runs body(0) to body(count - 1) on OpenMP's threads, and rethrows the first exception.
// Inside another parallel loop it runs on the calling thread.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);

class Cancelled : public std::runtime_error {
 public:
  Cancelled() : std::runtime_error("interrupted") {}
};

// From now on, the calling thread's loops throw Cancelled once the flag is set.
void cancel_loops_when(const std::atomic<bool>* flag);

// For a long loop inside one body of parallel_for.
void stop_if_cancelled();

// Runs `work`, and gives it up at the next step of a loop once the flag is set.
void unless_cancelled(const std::atomic<bool>* flag, const std::function<void()>& work);

int thread_count();
void set_thread_count(int threads);

}  // namespace attncheck
