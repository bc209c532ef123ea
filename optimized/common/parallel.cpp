#include "optimized/common/parallel.h"

#include <omp.h>

#include <exception>

namespace attncheck {
namespace {

// Waking a thread takes some microseconds, in which one core does about this much.
constexpr double kWorthAThread = 2e5;

}  // namespace

void parallel_for(int64_t count, double work, const std::function<void(int64_t)>& task) {
  if (count < 2 || work < kWorthAThread || omp_in_parallel() != 0) {
    for (int64_t index = 0; index < count; ++index) {
      task(index);
    }
    return;
  }
  std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic)
  for (int64_t index = 0; index < count; ++index) {
    try {
      task(index);
    } catch (...) {
#pragma omp critical(attncheck_parallel_failure)
      failure = std::current_exception();
    }
  }
  if (failure) {
    std::rethrow_exception(failure);
  }
}

}  // namespace attncheck
