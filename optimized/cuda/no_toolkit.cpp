// Takes the place of runtime.cu in a build without nvcc.
#include <stdexcept>

#include "optimized/cuda/gpu.h"

namespace attncheck::cuda {
namespace {

constexpr const char* kReason =
    "this build has no GPU code: nvcc was not found, or ATTNCHECK_CUDA is OFF";

}  // namespace

GpuSearch find_gpu() {
  return {.problem = kReason};
}

std::unique_ptr<Device> open_gpu(CUstream_st* /*stream*/) {
  throw std::runtime_error(kReason);
}

std::unique_ptr<Device> open_gpu() {
  return open_gpu(nullptr);
}

}  // namespace attncheck::cuda
