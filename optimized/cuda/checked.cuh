#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#define ATTNCHECK_CHECKED(call) ::attncheck::cuda::require_success((call), #call)

namespace attncheck::cuda {

inline void require_success(cudaError_t status, const char* call) {
  if (status != cudaSuccess) {
    // Clears the error, which the check after this thread's next launch would otherwise report.
    static_cast<void>(cudaGetLastError());
    throw std::runtime_error(std::string(call) + " failed: " + cudaGetErrorString(status));
  }
}

}  // namespace attncheck::cuda
