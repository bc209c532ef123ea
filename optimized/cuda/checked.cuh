#pragma once

#include <cuda_runtime.h>

#include <string>

#include "optimized/cuda/device_fault.h"

#define ATTNCHECK_CHECKED(call) ::attncheck::cuda::require_success((call), #call)
#define ATTNCHECK_LAUNCHED(call) \
  ::attncheck::cuda::require_success((call), #call, ::attncheck::cuda::CallTo::launch)

namespace attncheck::cuda {

inline void require_success(cudaError_t status, const char* call, CallTo purpose = CallTo::other) {
  if (status != cudaSuccess) {
    // Clears the error, which the check after this thread's next launch would otherwise report.
    static_cast<void>(cudaGetLastError());
    throw_cuda_error(status, std::string(call) + " failed: " + cudaGetErrorString(status), purpose);
  }
}

}  // namespace attncheck::cuda
