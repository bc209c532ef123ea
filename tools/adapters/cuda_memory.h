// GPU memory and a stream for a C kernel. The driver is loaded when it is first needed, so that no
// build depends on the CUDA toolkit.
#pragma once

#include <cstdint>

#include "tools/adapters/channel.h"

namespace attncheck::adapters {

// A tensor does not fit, which skips the case.
class NoRoom : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws std::runtime_error with the driver's message.
class CudaMemory {
 public:
  // A copy in the order of the kernel's stream does not wait for work on other streams.
  enum class Order { any, of_stream };

  // In the primary context, which the runtime API uses too.
  explicit CudaMemory(int ordinal);

  void* stream() const { return stream_; }

  // Throws NoRoom.
  std::shared_ptr<std::byte> allocate(size_t size) const;
  void upload(std::byte* device, const std::byte* host, size_t size) const;
  void download(std::byte* host, const std::byte* device, size_t size, Order order) const;
  // For all streams. Throws what a kernel on any of them did wrong.
  void wait() const;

 private:
  template <class... Arguments>
  int attempt(const char* function, Arguments... arguments) const;
  void check(const char* function, int result) const;
  template <class... Arguments>
  void call(const char* function, Arguments... arguments) const;

  void* driver_;
  void* stream_ = nullptr;
};

}  // namespace attncheck::adapters
