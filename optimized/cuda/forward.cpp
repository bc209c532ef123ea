#include "optimized/cuda/forward.h"

#include <numeric>

#include "optimized/cuda/variants.h"

namespace attncheck::cuda {
namespace {

const std::map<std::string, void (*)(const Call&)> kVariants = {
    {"softmax", softmax},
    {"linear", linear},
    {"gated_delta", gated_delta},
    {"rope", rope},
    {"axial_contract", axial_contract},
    {"rmsnorm", rmsnorm},
    {"swiglu", swiglu},
    {"fractal", fractal},
    {"hybrid", hybrid},
    {"transformer_layer", transformer_layer},
    {"axial", axial}};

// The storage type, unless some input has a type of its own, which rounding would damage.
DType operand_type(const DeviceTensors& inputs, DType storage) {
  for (const auto& [name, tensor] : inputs) {
    const DType dtype = tensor.array.dtype;
    if (is_float(dtype) && dtype != storage && !name.starts_with("state_")) {
      return DType::f32;
    }
  }
  return storage;
}

}  // namespace

DeviceTensor allocate(Device& device, DType dtype, const Shape& shape) {
  const int64_t size = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
  const std::shared_ptr<std::byte> memory =
      size > 0 ? device.allocate(size * byte_size(dtype)) : nullptr;
  return {{memory.get(), size, dtype}, shape, memory};
}

Names forward_variants() {
  Names names;
  for (const auto& entry : kVariants) {
    names.push_back(entry.first);
  }
  return names;
}

void forward(Device& device, const std::string& variant, const Params& params,
             const DeviceTensors& inputs, const DeviceTensors& outputs) {
  const Steps steps(device, operand_type(inputs, outputs.at("out").array.dtype));
  kVariants.at(variant)({steps, params, Named(inputs), Named(outputs)});
}

}  // namespace attncheck::cuda
