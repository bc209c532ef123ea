#pragma once

#include <cuda_runtime.h>

#include "optimized/cuda/operations.h"

namespace attncheck::cuda {

void launch_on_gpu(cudaStream_t stream, const Operation& operation);

}  // namespace attncheck::cuda
