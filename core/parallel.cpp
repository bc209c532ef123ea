#include "core/parallel.h"

#include <omp.h>

#include <exception>
#include <utility>

namespace attncheck {
namespace {

thread_local const std::atomic<bool>* cancel_flag = nullptr;

class CancelScope {
 public:
  explicit CancelScope(const std::atomic<bool>* flag) : outer_(std::exchange(cancel_flag, flag)) {}
  CancelScope(const CancelScope&) = delete;
  CancelScope& operator=(const CancelScope&) = delete;
  ~CancelScope() { cancel_flag = outer_; }

 private:
  const std::atomic<bool>* outer_;
};

}  // namespace

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  const auto step = [&body, flag = cancel_flag](int64_t i) {
    const CancelScope scope(flag);
    stop_if_cancelled();
    body(i);
  };
  if (count <= 1 || thread_count() == 1) {
    for (int64_t i = 0; i < count; ++i) {
      step(i);
    }
    return;
  }
  std::atomic<bool> failed = false;
  std::exception_ptr first_error;
#pragma omp parallel for schedule(dynamic)
  for (int64_t i = 0; i < count; ++i) {
    try {
      if (!failed) {
        step(i);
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

void cancel_loops_when(const std::atomic<bool>* flag) {
  cancel_flag = flag;
}

void stop_if_cancelled() {
  if (cancel_flag != nullptr && *cancel_flag) {
    throw Cancelled();
  }
}

void unless_cancelled(const std::atomic<bool>* flag, const std::function<void()>& work) try {
  const CancelScope scope(flag);
  work();
} catch (const Cancelled&) {
  // The caller has the flag.
}

int thread_count() {
  return omp_in_parallel() != 0 ? 1 : omp_get_max_threads();
}

void set_thread_count(int threads) {
  omp_set_num_threads(threads);
}

}  // namespace attncheck
