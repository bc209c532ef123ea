// Where the GPU oracle's kernels run: on a GPU, or on the CPU's imitation of one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "reference/gpu/operations.h"

namespace attncheck::reference::gpu {

// One thread's calls take effect in order, and several threads may share a device. Whatever fails
// throws std::runtime_error, at the latest in the next download.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;

  // It may be released as soon as its last use has been launched.
  virtual std::shared_ptr<std::byte> allocate(int64_t bytes) = 0;
  // How much a sweep should take beside its answers. It takes more if one tile of queries needs it.
  virtual int64_t scratch_bytes() = 0;

  virtual void clear(std::byte* memory, int64_t bytes) = 0;
  virtual void upload(std::byte* to, const std::byte* from, int64_t bytes) = 0;
  virtual void download(std::byte* to, const std::byte* from, int64_t bytes) = 0;
  virtual void launch(const Operation& operation) = 0;

  // False once a kernel's fault has spoilt the GPU for the whole process.
  virtual bool is_usable() = 0;
};

// Throws, with the reason, if the kernels cannot run there. Each call on the result makes that GPU
// the calling thread's current one.
std::shared_ptr<Device> open_gpu(int number);

std::shared_ptr<Device> open_imitation(int64_t scratch_bytes = int64_t{64} << 20);

}  // namespace attncheck::reference::gpu
