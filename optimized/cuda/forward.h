// The variants on device memory. Nothing here copies to or from the host, or waits for the device.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "core/params.h"
#include "core/tensor.h"
#include "optimized/cuda/device.h"

namespace attncheck::cuda {

// Contiguous, in device memory. Floats are f32, f16 or bf16, and codes e4m3 or q8_0 as u8.
struct DeviceTensor {
  Array array;
  Shape shape;
  std::shared_ptr<std::byte> owner;  // may be null
  bool heads_inside = false;         // a pool [P,H,S,D] that is stored as [P,S,H,D]
};

using DeviceTensors = std::map<std::string, DeviceTensor, std::less<>>;

// Uninitialized.
DeviceTensor allocate(Device& device, DType dtype, const Shape& shape);

Names forward_variants();
Names backward_variants();

// Launches the kernels that fill `outputs`, the gradients too if there is a `grad_out`.
// The tensors and `params` are those of a valid Problem.
void forward(Device& device, const std::string& variant, const Params& params,
             const DeviceTensors& inputs, const DeviceTensors& outputs);

}  // namespace attncheck::cuda
