#pragma once

#include <span>

#include "optimized/common/sequences.h"
#include "optimized/cuda/forward.h"

namespace attncheck::cuda {

// As `forward`, for a paged case. The lengths in `sequences` size the launches.
void paged_softmax(Device& device, const Params& params, const DeviceTensors& inputs,
                   const DeviceTensors& outputs, std::span<const SoftmaxSequence> sequences);

}  // namespace attncheck::cuda
