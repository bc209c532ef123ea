#include "optimized/common/parallel.h"

#include <algorithm>

#include "core/parallel.h"

namespace attncheck {
namespace {

// Waking a thread takes some microseconds, in which one core does about this much.
constexpr double kWorthAThread = 2e5;

}  // namespace

void parallel_for(int64_t count, double work, const std::function<void(int64_t)>& task) {
  if (count > 1 && work >= kWorthAThread) {
    parallel_for(count, task);
    return;
  }
  for (int64_t index = 0; index < count; ++index) {
    stop_if_cancelled();
    task(index);
  }
}

void parallel_runs(int64_t count, double work, const std::function<void(int64_t)>& task) {
  const int64_t runs = std::min<int64_t>(thread_count(), count);
  parallel_for(runs, work, [&](int64_t run) {
    for (int64_t index = count * run / runs; index < count * (run + 1) / runs; ++index) {
      task(index);
    }
  });
}

}  // namespace attncheck
