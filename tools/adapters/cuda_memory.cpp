#include "tools/adapters/cuda_memory.h"

#include <dlfcn.h>

#include <string>

namespace attncheck::adapters {

// A CUdeviceptr is 64 bits wide and is passed like a pointer. A CUresult is an int, 0 for success.
template <class... Arguments>
int CudaMemory::attempt(const char* function, Arguments... arguments) const {
  const auto address = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver_, function));
  if (address == nullptr) {
    throw std::runtime_error(std::string("the CUDA driver lacks ") + function);
  }
  return address(arguments...);
}

void CudaMemory::check(const char* function, int result) const {
  if (result != 0) {
    const char* text = nullptr;
    attempt("cuGetErrorString", result, &text);
    throw std::runtime_error("CUDA error " + std::to_string(result) + " in " + function + ": " +
                             (text != nullptr ? text : "unknown"));
  }
}

template <class... Arguments>
void CudaMemory::call(const char* function, Arguments... arguments) const {
  check(function, attempt(function, arguments...));
}

CudaMemory::CudaMemory(int ordinal) : driver_(dlopen("libcuda.so.1", RTLD_NOW)) {
  if (driver_ == nullptr) {
    throw std::runtime_error(std::string("it takes GPU memory, but there is no CUDA driver: ") +
                             dlerror());
  }
  int device = 0;
  void* context = nullptr;
  call("cuInit", 0U);
  call("cuDeviceGet", &device, ordinal);
  call("cuDevicePrimaryCtxRetain", &context, device);
  call("cuCtxSetCurrent", context);
  call("cuStreamCreate", &stream_, 0U);
}

std::shared_ptr<std::byte> CudaMemory::allocate(size_t size) const {
  constexpr int kOutOfMemory = 2;
  std::byte* start = nullptr;
  const int result = attempt("cuMemAlloc_v2", &start, size + kMostShift);
  if (result == kOutOfMemory) {
    throw NoRoom("the GPU has no room for the " + std::to_string(size >> 20) +
                 " MiB that a tensor of this case spans");
  }
  check("cuMemAlloc_v2", result);
  // A broken context refuses to free, and is about to go with its process.
  return {start + next_shift(),
          [this, start](std::byte* /*first*/) { attempt("cuMemFree_v2", start); }};
}

void CudaMemory::upload(std::byte* device, const std::byte* host, size_t size) const {
  call("cuMemcpyHtoD_v2", device, host, size);
}

void CudaMemory::download(std::byte* host, const std::byte* device, size_t size,
                          Order order) const {
  if (order == Order::any) {
    call("cuMemcpyDtoH_v2", host, device, size);
    return;
  }
  call("cuMemcpyDtoHAsync_v2", host, device, size, stream_);
  call("cuStreamSynchronize", stream_);
}

void CudaMemory::wait() const {
  call("cuCtxSynchronize");
}

}  // namespace attncheck::adapters
