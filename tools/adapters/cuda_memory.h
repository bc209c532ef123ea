// GPU memory and a stream for a C kernel. The driver is loaded when it is first needed, so that no
// build depends on the CUDA toolkit.
#pragma once

#include <cstdint>

#include "tools/adapters/channel.h"

namespace attncheck::adapters {

// Throws std::runtime_error with the driver's message.
class CudaMemory {
 public:
  // In the primary context, which the runtime API uses too.
  explicit CudaMemory(int ordinal);

  void* stream() const { return stream_; }

  // The address of a copy, which lasts until the next call.
  std::byte* upload(const Pages& host);
  // For all streams. Throws what a kernel on any of them did wrong.
  void wait() const;
  void download(const Pages& host) const;

 private:
  template <class... Arguments>
  void call(const char* function, Arguments... arguments) const;

  void* driver_;
  void* stream_ = nullptr;
  std::byte* memory_ = nullptr;
  size_t capacity_ = 0;
};

}  // namespace attncheck::adapters
