#include "tools/adapters/cuda_memory.h"

#include <dlfcn.h>

#include <string>

namespace attncheck::adapters {
namespace {

constexpr const char* kDriver = "libcuda.so.1";

// A CUdeviceptr is 64 bits wide and is passed like a pointer. A CUresult is an int, 0 for success.
template <class... Arguments>
int attempt(void* driver, const char* function, Arguments... arguments) {
  const auto address = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, function));
  if (address == nullptr) {
    throw std::runtime_error(std::string("the CUDA driver lacks ") + function);
  }
  return address(arguments...);
}

void require_success(void* driver, const char* function, int result) {
  if (result != 0) {
    const char* text = nullptr;
    attempt(driver, "cuGetErrorString", result, &text);
    throw DriverError(result, "CUDA error " + std::to_string(result) + " in " + function + ": " +
                                  (text != nullptr ? text : "unknown"));
  }
}

template <class... Arguments>
void call_driver(void* driver, const char* function, Arguments... arguments) {
  require_success(driver, function, attempt(driver, function, arguments...));
}

}  // namespace

bool wait_for_own_context() {
  const std::unique_ptr<void, int (*)(void*)> driver(dlopen(kDriver, RTLD_NOW | RTLD_NOLOAD),
                                                     dlclose);
  void* context = nullptr;
  if (!driver || attempt(driver.get(), "cuCtxGetCurrent", &context) != 0 || context == nullptr) {
    return false;
  }
  call_driver(driver.get(), "cuCtxSynchronize");
  return true;
}

CudaMemory::CudaMemory(int ordinal) : driver_(dlopen(kDriver, RTLD_NOW)) {
  if (driver_ == nullptr) {
    throw std::runtime_error(std::string("it takes GPU memory, but there is no CUDA driver: ") +
                             dlerror());
  }
  int device = 0;
  void* context = nullptr;
  call_driver(driver_, "cuInit", 0U);
  call_driver(driver_, "cuDeviceGet", &device, ordinal);
  call_driver(driver_, "cuDevicePrimaryCtxRetain", &context, device);
  call_driver(driver_, "cuCtxSetCurrent", context);
  call_driver(driver_, "cuStreamCreate", &stream_, 0U);
}

std::shared_ptr<std::byte> CudaMemory::allocate(size_t size) const {
  constexpr int kOutOfMemory = 2;
  std::byte* start = nullptr;
  const int result = attempt(driver_, "cuMemAlloc_v2", &start, size + kMostShift);
  if (result == kOutOfMemory) {
    throw NoRoom("the GPU has no room for the " + std::to_string(size >> 20) +
                 " MiB that a tensor of this case spans");
  }
  require_success(driver_, "cuMemAlloc_v2", result);
  // A broken context refuses to free, and is about to go with its process.
  return {start + next_shift(),
          [this, start](std::byte* /*first*/) { attempt(driver_, "cuMemFree_v2", start); }};
}

void CudaMemory::upload(std::byte* device, const std::byte* host, size_t size) const {
  call_driver(driver_, "cuMemcpyHtoD_v2", device, host, size);
}

void CudaMemory::download(std::byte* host, const std::byte* device, size_t size,
                          Order order) const {
  if (order == Order::any) {
    call_driver(driver_, "cuMemcpyDtoH_v2", host, device, size);
    return;
  }
  call_driver(driver_, "cuMemcpyDtoHAsync_v2", host, device, size, stream_);
  call_driver(driver_, "cuStreamSynchronize", stream_);
}

void CudaMemory::wait() const {
  call_driver(driver_, "cuCtxSynchronize");
}

}  // namespace attncheck::adapters
