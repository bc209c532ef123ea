#include "optimized/cuda/forward.h"

#include <numeric>

#include "optimized/cuda/variants.h"

namespace attncheck::cuda {
namespace {

const std::map<std::string, void (*)(const Call&)> kVariants = {
#define ATTNCHECK_VARIANT(name) {#name, name},
#include "optimized/cuda/variants.inc"
};

const std::map<std::string, void (*)(const Call&)> kBackward = {
#define ATTNCHECK_VARIANT(name) {#name, name##_backward},
#include "optimized/cuda/backward_variants.inc"
};

Names names_in(const std::map<std::string, void (*)(const Call&)>& table) {
  Names names;
  for (const auto& entry : table) {
    names.push_back(entry.first);
  }
  return names;
}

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
  return names_in(kVariants);
}

Names backward_variants() {
  return names_in(kBackward);
}

void forward(Device& device, const std::string& variant, const Params& params,
             const DeviceTensors& inputs, const DeviceTensors& outputs) {
  const Steps steps(device, operand_type(inputs, outputs.at("out").array.dtype));
  const Call call{steps, params, Named(inputs), Named(outputs)};
  kVariants.at(variant)(call);
  if (inputs.contains("grad_out")) {
    kBackward.at(variant)(call);
  }
}

}  // namespace attncheck::cuda
