#include "tools/adapters/cuda_memory.h"

#include <dlfcn.h>

#include <string>

namespace attncheck::adapters {

// A CUdeviceptr is 64 bits wide and is passed like a pointer. A CUresult is an int, 0 for success.
template <class... Arguments>
void CudaMemory::call(const char* function, Arguments... arguments) const {
  const auto address = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver_, function));
  if (address == nullptr) {
    throw std::runtime_error(std::string("the CUDA driver lacks ") + function);
  }
  if (const int result = address(arguments...); result != 0) {
    const char* text = nullptr;
    reinterpret_cast<int (*)(int, const char**)>(dlsym(driver_, "cuGetErrorString"))(result, &text);
    throw std::runtime_error("CUDA error " + std::to_string(result) + " in " + function + ": " +
                             (text != nullptr ? text : "unknown"));
  }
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

std::byte* CudaMemory::upload(const Pages& host) {
  if (host.size() > capacity_) {
    if (std::exchange(capacity_, 0) > 0) {
      call("cuMemFree_v2", memory_);
    }
    call("cuMemAlloc_v2", &memory_, host.size());
    capacity_ = host.size();
  }
  call("cuMemcpyHtoD_v2", memory_, host.data(), host.size());
  // A copy from pageable memory may return before it has arrived.
  wait();
  return memory_;
}

void CudaMemory::wait() const {
  call("cuCtxSynchronize");
}

void CudaMemory::download(const Pages& host) const {
  call("cuMemcpyDtoH_v2", host.data(), memory_, host.size());
}

}  // namespace attncheck::adapters
