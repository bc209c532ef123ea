// Runs the device-side variants on host tensors: upload, forward(), download.
#pragma once

#include <functional>
#include <memory>

#include "core/implementation.h"
#include "optimized/cuda/device.h"

namespace attncheck::cuda {

// Called once per run, so that runs on different threads share nothing.
using DeviceFactory = std::function<std::unique_ptr<Device>()>;

// Sets the variants, the contract and the promises in `traits`.
ImplementationPtr implementation_on(Traits traits, DeviceFactory open_device);

}  // namespace attncheck::cuda
