#include "optimized/cuda_host/host.h"

#include <cstring>
#include <new>

#include "optimized/cuda/adapter.h"
#include "optimized/cuda/kernels/launch.h"

namespace attncheck::cuda::host {
namespace {

constexpr std::align_val_t kAlignment{256};

class HostDevice final : public Device {
 public:
  explicit HostDevice(const Options& options) : queue_(options) {}

  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    queue_.spend(bytes);
    std::shared_ptr<std::byte> memory(static_cast<std::byte*>(operator new(bytes, kAlignment)),
                                      [](std::byte* data) { operator delete(data, kAlignment); });
    std::memset(memory.get(), kPoison, bytes);
    return memory;
  }

  void upload(std::byte* to, const std::byte* from, int64_t bytes) override {
    std::memcpy(to, from, bytes);
  }

  void download(std::byte* to, const std::byte* from, int64_t bytes) override {
    upload(to, from, bytes);
  }

  void launch(const Operation& operation) override { launch_operation(queue_, operation); }

  double timed(const std::function<void()>& launches) override {
    launches();
    return 0;
  }

 private:
  Queue queue_;
};

}  // namespace

std::unique_ptr<Device> open_device(const Options& options) {
  return std::make_unique<HostDevice>(options);
}

ImplementationPtr implementation(const Options& options) {
  return implementation_on({.name = "cuda-host",
                            .summary = "the CUDA kernels' source, run on the CPU; not a GPU run",
                            .device = "cpu"},
                           [options] { return open_device(options); });
}

}  // namespace attncheck::cuda::host
