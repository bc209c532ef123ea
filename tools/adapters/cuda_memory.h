// GPU memory and a stream for a C kernel. The driver is loaded when it is first needed, so that no
// build depends on the CUDA toolkit.
#pragma once

#include <cstdint>
#include <string>

#include "tools/adapters/channel.h"

namespace attncheck::adapters {

// A tensor does not fit, which skips the case.
class NoRoom : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A call to the driver failed.
class DriverError : public std::runtime_error {
 public:
  DriverError(int code, const std::string& message) : std::runtime_error(message), code_(code) {}

  int code() const { return code_; }

 private:
  int code_;
};

// For a kernel that takes host memory, and may use a GPU by itself: waits for this thread's
// context. Returns whether there is one. Throws DriverError.
bool wait_for_own_context();

// Throws DriverError, or std::runtime_error where there is no driver.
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
  void* driver_;
  void* stream_ = nullptr;
};

}  // namespace attncheck::adapters
