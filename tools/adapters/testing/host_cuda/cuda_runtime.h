// Lets the host's compiler build a .cu file whose threads never wait for each other, and which
// launches through cudaLaunchKernelEx. Threads run one after another. Link cuda_runtime.c.
#pragma once

#include <cmath>
#include <cstddef>

#define __global__
#define __device__

enum cudaError_t : int { cudaSuccess = 0 };
using cudaStream_t = struct CUstream_st*;

struct dim3 {
  dim3(unsigned columns = 1, unsigned rows = 1) : x(columns), y(rows) {}

  unsigned x;
  unsigned y;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

extern "C" {
cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
cudaError_t stand_in_admit(unsigned columns, unsigned rows, unsigned threads, size_t shared_bytes);
void stand_in_break_context();
}

inline dim3 blockDim;
inline dim3 blockIdx;
inline dim3 threadIdx;

inline void __trap() {
  stand_in_break_context();
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  const dim3 grid = config->gridDim;
  blockDim = config->blockDim;
  const cudaError_t status = stand_in_admit(grid.x, grid.y, blockDim.x, config->dynamicSmemBytes);
  for (blockIdx.y = 0; blockIdx.y < grid.y && status == cudaSuccess; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
      for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
        kernel(arguments...);
      }
    }
  }
  return status;
}
