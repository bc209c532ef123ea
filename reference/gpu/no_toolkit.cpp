// Takes the place of cuda_device.cu in a build without nvcc.
#include <stdexcept>

#include "reference/gpu/device.h"

namespace attncheck::reference::gpu {

std::shared_ptr<Device> open_gpu(int /*number*/) {
  throw std::runtime_error(
      "this build has no GPU code: nvcc was not found, or ATTNCHECK_CUDA is OFF");
}

}  // namespace attncheck::reference::gpu
