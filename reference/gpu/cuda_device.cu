// A Device on the CUDA runtime. It keeps no state of its own: each thread works on its own stream.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "reference/gpu/device.h"
#include "reference/gpu/kernels/backward.h"
#include "reference/gpu/kernels/forward.h"
#include "reference/gpu/kernels/inputs.h"
#include "reference/gpu/kernels/multiply.h"
#include "reference/gpu/kernels/scoring.h"

namespace attncheck::reference::gpu {
namespace {

// Enough for a dozen heads of 4096 tokens, which fill the largest GPUs.
constexpr int64_t kMostScratchBytes = int64_t{4} << 30;

// Two blocks on a multiprocessor leave each thread 128 registers. These two need more.
template <class Arguments>
constexpr int kResidentBlocks = 2;
template <>
constexpr int kResidentBlocks<Multiply<double>> = 1;
template <>
constexpr int kResidentBlocks<Differentiate> = 1;

template <class Arguments>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<Arguments>)
    enter(const __grid_constant__ Arguments arguments) {
  on_gpu::run(arguments, blockIdx.x);
}

// Also clears the error, which other code on this thread would otherwise take for its own.
bool succeeded(cudaError_t status) {
  if (status != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
  }
  return status == cudaSuccess;
}

void require(cudaError_t status, const std::string& what) {
  if (!succeeded(status)) {
    throw std::runtime_error(what + ": " + cudaGetErrorString(status));
  }
}

class Gpu final : public Device {
 public:
  Gpu(int number, std::string name) : number_(number), name_(std::move(name)) {}

  std::string name() const override { return name_; }

  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    select();
    void* memory = nullptr;
    require(cudaMalloc(&memory, bytes), "allocating " + std::to_string(bytes >> 20) + " MiB");
    const auto release = [](std::byte* data) {
      succeeded(cudaStreamSynchronize(cudaStreamPerThread));
      succeeded(cudaFree(data));
    };
    return {static_cast<std::byte*>(memory), release};
  }

  int64_t scratch_bytes() override {
    select();
    size_t available = 0;
    size_t total = 0;
    require(cudaMemGetInfo(&available, &total), "asking for the free memory");
    // The rest is for the kernel under test, and for other threads' cases.
    const auto share = static_cast<int64_t>(available / 4);
    return share < kMostScratchBytes ? share : kMostScratchBytes;
  }

  void clear(std::byte* memory, int64_t bytes) override {
    select();
    require(cudaMemsetAsync(memory, 0, bytes, cudaStreamPerThread), "clearing memory");
  }

  void upload(std::byte* to, const std::byte* from, int64_t bytes) override {
    copy(to, from, bytes, cudaMemcpyHostToDevice);
  }

  void download(std::byte* to, const std::byte* from, int64_t bytes) override {
    copy(to, from, bytes, cudaMemcpyDeviceToHost);
  }

  void launch(const Operation& operation) override {
    select();
    std::visit([](const auto& arguments) { start(arguments); }, operation);
  }

  bool is_usable() override {
    return succeeded(cudaSetDevice(number_)) &&
           succeeded(cudaStreamSynchronize(cudaStreamPerThread));
  }

 private:
  void select() const { require(cudaSetDevice(number_), "selecting the GPU"); }

  template <class Arguments>
  static void start(const Arguments& arguments) {
    const int64_t blocks = arguments.blocks();
    if (blocks > INT32_MAX) {
      throw std::runtime_error("a kernel needs more blocks than a grid has");
    }
    if (blocks > 0) {
      enter<<<static_cast<unsigned>(blocks), kBlockThreads, 0, cudaStreamPerThread>>>(arguments);
      require(cudaGetLastError(), "launching a kernel");
    }
  }

  // Waits, because the host's side may be a temporary.
  void copy(std::byte* to, const std::byte* from, int64_t bytes, cudaMemcpyKind kind) const {
    select();
    require(cudaMemcpyAsync(to, from, bytes, kind, cudaStreamPerThread), "copying");
    require(cudaStreamSynchronize(cudaStreamPerThread), "waiting for the GPU");
  }

  int number_;
  std::string name_;
};

}  // namespace

std::shared_ptr<Device> open_gpu(int number) {
  int driver = 0;
  if (!succeeded(cudaDriverGetVersion(&driver)) || driver == 0) {
    throw std::runtime_error("there is no NVIDIA driver on this machine");
  }
  const std::string gpu = "GPU " + std::to_string(number);
  cudaDeviceProp properties{};
  require(cudaGetDeviceProperties(&properties, number), gpu);
  require(cudaSetDevice(number), gpu);
  // This fails if the build has no code for it.
  cudaFuncAttributes attributes{};
  require(cudaFuncGetAttributes(&attributes, enter<Survey>), properties.name);
  return std::make_shared<Gpu>(number, properties.name);
}

}  // namespace attncheck::reference::gpu
