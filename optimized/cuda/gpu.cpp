#include "optimized/cuda/gpu.h"

#include "optimized/cuda/adapter.h"

namespace attncheck::cuda {

ImplementationPtr gpu_implementation() {
  const GpuSearch gpu = find_gpu();
  return implementation_on({.name = "cuda",
                            .summary = "the CUDA kernels, on a GPU",
                            .device = gpu.name.empty() ? "cuda" : "cuda (" + gpu.name + ")",
                            .unavailable = gpu.problem},
                           [] { return open_gpu(); });
}

}  // namespace attncheck::cuda
