// A Device on the CUDA runtime.
#include <map>
#include <mutex>

#include "optimized/cuda/checked.cuh"
#include "optimized/cuda/gpu.h"
#include "optimized/cuda/kernels/launch.h"

namespace attncheck::cuda {
namespace {

// bf16 mma and cp.async came with compute capability 8.0.
constexpr int kOldestGeneration = 8;

// Memory that the pool keeps between runs. Mapping it afresh would count in each run's time.
constexpr uint64_t kBytesKept = uint64_t{4} << 30;

// The gate's largest case takes a GPU well under a second, and a sanitizer a hundred times that.
constexpr std::chrono::seconds kLongestWait(120);

using Stream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;
using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

int current_gpu() {
  int gpu = 0;
  ATTNCHECK_CHECKED(cudaGetDevice(&gpu));
  return gpu;
}

// One per GPU, for the life of the process. The default pool's settings belong to the caller.
cudaMemPool_t memory_pool() {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const int gpu = current_gpu();
  const std::lock_guard<std::mutex> lock(mutex);
  if (!pools.contains(gpu)) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = gpu;
    cudaMemPool_t pool = nullptr;
    uint64_t kept = kBytesKept;
    ATTNCHECK_CHECKED(cudaMemPoolCreate(&pool, &properties));
    ATTNCHECK_CHECKED(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept));
    pools[gpu] = pool;
  }
  return pools[gpu];
}

[[noreturn]] void refuse_allocation(int64_t bytes) {
  static_cast<void>(cudaGetLastError());
  size_t available = 0;
  size_t total = 0;
  ATTNCHECK_CHECKED(cudaMemGetInfo(&available, &total));
  throw Unsupported("the GPU is out of memory: a tensor needs " + std::to_string(bytes >> 20) +
                    " MiB, and " + std::to_string(available >> 20) + " of " +
                    std::to_string(total >> 20) + " MiB are free");
}

class Gpu final : public Device {
 public:
  explicit Gpu(cudaStream_t stream) : stream_(stream) {}
  explicit Gpu(Stream stream) : stream_(stream.get()), owned_(std::move(stream)) {}

  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    void* memory = nullptr;
    const cudaError_t status = cudaMallocFromPoolAsync(&memory, bytes, pool_, stream_);
    if (status == cudaErrorMemoryAllocation) {
      refuse_allocation(bytes);
    }
    require_success(status, "cudaMallocFromPoolAsync");
    // A deleter cannot throw. The check after the next launch picks up its error.
    const auto release = [stream = stream_](std::byte* data) { cudaFreeAsync(data, stream); };
    return {static_cast<std::byte*>(memory), release};
  }

  void upload(std::byte* to, const std::byte* from, int64_t bytes) override {
    copy(to, from, bytes, cudaMemcpyHostToDevice);
  }

  void download(std::byte* to, const std::byte* from, int64_t bytes) override {
    copy(to, from, bytes, cudaMemcpyDeviceToHost);
  }

  void launch(const Operation& operation) override {
    gpu::Queue queue{stream_};
    gpu::launch_operation(queue, operation);
  }

  double timed(const std::function<void()>& launches) override {
    const Event start = new_event();
    const Event stop = new_event();
    ATTNCHECK_CHECKED(cudaEventRecord(start.get(), stream_));
    launches();
    ATTNCHECK_CHECKED(cudaEventRecord(stop.get(), stream_));
    wait_for_device([&] { return has_happened(stop); }, kLongestWait);
    float milliseconds = 0;
    ATTNCHECK_CHECKED(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()));
    return milliseconds / 1e3;
  }

 private:
  static Event new_event() {
    cudaEvent_t event = nullptr;
    ATTNCHECK_CHECKED(cudaEventCreate(&event));
    return {event, cudaEventDestroy};
  }

  static bool has_happened(const Event& event) {
    const cudaError_t status = cudaEventQuery(event.get());
    if (status == cudaErrorNotReady) {
      static_cast<void>(cudaGetLastError());
      return false;
    }
    require_success(status, "cudaEventQuery");
    return true;
  }

  // Waits, because the host's side may be a temporary.
  void copy(std::byte* to, const std::byte* from, int64_t bytes, cudaMemcpyKind kind) {
    ATTNCHECK_CHECKED(cudaMemcpyAsync(to, from, bytes, kind, stream_));
    ATTNCHECK_CHECKED(cudaStreamSynchronize(stream_));
  }

  cudaStream_t stream_;
  Stream owned_{nullptr, cudaStreamDestroy};
  cudaMemPool_t pool_ = memory_pool();
};

}  // namespace

GpuSearch find_gpu() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return {.problem = "no GPU: there is no NVIDIA driver on this machine"};
  }
  int gpu = 0;
  cudaDeviceProp properties{};
  cudaError_t status = cudaGetDevice(&gpu);
  if (status == cudaSuccess) {
    status = cudaGetDeviceProperties(&properties, gpu);
  }
  if (status != cudaSuccess) {
    return {.problem = std::string("no usable GPU: ") + cudaGetErrorString(status)};
  }
  if (properties.major < kOldestGeneration) {
    return {properties.name, "the kernels need compute capability 8.0, and this GPU has " +
                                 std::to_string(properties.major) + "." +
                                 std::to_string(properties.minor)};
  }
  // Some virtual GPUs and Windows drivers lack them, and then every allocation would fail.
  if (properties.memoryPoolsSupported == 0) {
    return {properties.name, "the kernels need memory pools, which this GPU's driver lacks"};
  }
  return {properties.name};
}

std::unique_ptr<Device> open_gpu(CUstream_st* stream) {
  return std::make_unique<Gpu>(stream);
}

std::unique_ptr<Device> open_gpu() {
  cudaStream_t stream = nullptr;
  ATTNCHECK_CHECKED(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return std::make_unique<Gpu>(Stream(stream, cudaStreamDestroy));
}

}  // namespace attncheck::cuda
