#include "core/parallel.h"

#include <omp.h>

#include <atomic>
#include <exception>

namespace attncheck {

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  if (count <= 1 || thread_count() == 1) {
    for (int64_t i = 0; i < count; ++i) {
      body(i);
    }
    return;
  }
  std::atomic<bool> failed = false;
  std::exception_ptr first_error;
#pragma omp parallel for schedule(dynamic)
  for (int64_t i = 0; i < count; ++i) {
    try {
      if (!failed) {
        body(i);
      }
    } catch (...) {
      if (!failed.exchange(true)) {
        first_error = std::current_exception();
      }
    }
  }
  if (first_error) {
    std::rethrow_exception(first_error);
  }
}

int thread_count() {
  return omp_in_parallel() != 0 ? 1 : omp_get_max_threads();
}

void set_thread_count(int threads) {
  omp_set_num_threads(threads);
}

}  // namespace attncheck
