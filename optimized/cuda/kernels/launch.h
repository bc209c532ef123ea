// Starts kernels. No choice between kernels looks at the batch size, so that an item gets the same
// bits alone as in a batch.
#pragma once

#include "optimized/cuda/kernels/platform.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// Picks the kernel.
void launch_operation(Queue& queue, const Operation& operation);

// These return false if no tensor-core kernel suits the arguments.
bool launch_on_tensor_cores(Queue& queue, const Attention& a);
bool launch_on_tensor_cores(Queue& queue, const Product& p);
bool launch_on_tensor_cores(Queue& queue, const LinearOutputs& p);
bool launch_on_tensor_cores(Queue& queue, const AttentionGradients& g);

void launch_on_tensor_cores(Queue& queue, const MmaDelta& m);

// Work past the grid's limit goes into further launches.
template <class Kernel, class Arguments>
void launch(Queue& queue, const Arguments& arguments) {
  const int64_t blocks = Kernel::blocks(arguments);
  for (int64_t first = 0; first < blocks; first += queue.grid_limit()) {
    queue.start<Kernel, kThreads>(first, lesser(blocks - first, queue.grid_limit()), arguments);
  }
}

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
