#include "optimized/common/parallel.h"

#include <omp.h>

#include <exception>

namespace attncheck {
namespace {

// Waking a thread takes some microseconds, in which one core does about this much.
constexpr double kWorthAThread = 2e5;

// Calls `loop(guarded_task)`, which spreads the tasks over threads, unless the job is too small.
template <class Loop>
void run_tasks(int64_t count, double work, const std::function<void(int64_t)>& task,
               const Loop& loop) {
  if (count < 2 || work < kWorthAThread || omp_in_parallel() != 0) {
    for (int64_t index = 0; index < count; ++index) {
      task(index);
    }
    return;
  }
  std::exception_ptr failure;
  loop([&](int64_t index) {
    try {
      task(index);
    } catch (...) {
#pragma omp critical(attncheck_parallel_failure)
      failure = std::current_exception();
    }
  });
  if (failure) {
    std::rethrow_exception(failure);
  }
}

}  // namespace

void parallel_for(int64_t count, double work, const std::function<void(int64_t)>& task) {
  run_tasks(count, work, task, [count](const auto& guarded_task) {
#pragma omp parallel for schedule(dynamic)
    for (int64_t index = 0; index < count; ++index) {
      guarded_task(index);
    }
  });
}

void parallel_runs(int64_t count, double work, const std::function<void(int64_t)>& task) {
  run_tasks(count, work, task, [count](const auto& guarded_task) {
#pragma omp parallel for schedule(static)
    for (int64_t index = 0; index < count; ++index) {
      guarded_task(index);
    }
  });
}

}  // namespace attncheck
