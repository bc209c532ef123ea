// A stream of work on a GPU, or on cuda-host's imitation of one.
#pragma once

#include <functional>
#include <memory>

#include "optimized/cuda/operations.h"

namespace attncheck::cuda {

// Calls take effect in order. One thread uses a Device, and it outlives its memory.
class Device {
 public:
  virtual ~Device() = default;

  // Aligned to 256 bytes. It may be released as soon as its last use has been launched.
  virtual std::shared_ptr<std::byte> allocate(int64_t bytes) = 0;

  virtual void upload(std::byte* to, const std::byte* from, int64_t bytes) = 0;
  virtual void download(std::byte* to, const std::byte* from, int64_t bytes) = 0;

  virtual void launch(const Operation& operation) = 0;

  // Waits for what `launches` starts. Returns its device time in seconds, or 0 if not measured.
  virtual double timed(const std::function<void()>& launches) = 0;
};

}  // namespace attncheck::cuda
