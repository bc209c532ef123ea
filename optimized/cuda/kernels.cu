// Compiles every kernel for the GPU.
#include "optimized/cuda/kernels.cuh"
#include "optimized/cuda/kernels/dispatch.h"

namespace attncheck::cuda {

void launch_on_gpu(cudaStream_t stream, const Operation& operation) {
  gpu::Queue queue{stream};
  std::visit(gpu::Dispatch{queue}, operation);
}

}  // namespace attncheck::cuda
