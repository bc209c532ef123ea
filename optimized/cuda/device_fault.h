// The failures that are particular to a GPU.
#pragma once

#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>

#include "core/cuda_errors.h"

namespace attncheck::cuda {

class DeviceFault : public std::runtime_error {
 public:
  // One of the kinds in core/cuda_errors.h.
  DeviceFault(const char* kind, const std::string& message)
      : std::runtime_error(message), kind_(kind) {}

  const char* kind() const { return kind_; }

 private:
  const char* kind_;
};

enum class CallTo { launch, other };

[[noreturn]] inline void throw_cuda_error(int code, const std::string& message, CallTo purpose) {
  if (breaks_context(code)) {
    throw DeviceFault(kBrokenContext, "it broke its CUDA context: " + message);
  }
  if (purpose == CallTo::launch) {
    throw DeviceFault(kRefusedLaunch, "a launch was refused: " + message);
  }
  throw std::runtime_error(message);
}

// The clock starts once all is launched, so the time that the driver takes to compile is not in it.
template <class IsDone>
void wait_for_device(const IsDone& is_done, std::chrono::seconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!is_done()) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw DeviceFault(
          kHang, "it hung: the GPU had not finished after " + std::to_string(limit.count()) + " s");
    }
    std::this_thread::yield();
  }
}

}  // namespace attncheck::cuda
