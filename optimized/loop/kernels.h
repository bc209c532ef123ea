// The `loop` back end: scalar loops and recurrences, a token or a line at a time.
#pragma once

#include "core/implementation.h"
#include "optimized/common/packing.h"

namespace attncheck::loop {

Kernel softmax_kernel();
Kernel linear_kernel();
Kernel gated_delta_kernel();
Kernel rope_kernel();
Kernel axial_contract_kernel();
Kernel rmsnorm_kernel();
Kernel swiglu_kernel();
Kernel fractal_kernel();
Kernel hybrid_kernel();
Kernel transformer_layer_kernel();
Kernel axial_kernel();
Kernel softmax_backward_kernel();
Kernel linear_backward_kernel();

inline KernelTable kernels() {
  return {{"softmax", by_sequence(softmax_kernel())},
          {"linear", by_sequence(linear_kernel())},
          {"gated_delta", by_sequence(gated_delta_kernel())},
          {"rope", rope_kernel()},
          {"axial_contract", axial_contract_kernel()},
          {"rmsnorm", rmsnorm_kernel()},
          {"swiglu", swiglu_kernel()},
          {"fractal", fractal_kernel()},
          {"hybrid", hybrid_kernel()},
          {"transformer_layer", transformer_layer_kernel()},
          {"axial", axial_kernel()}};
}

inline KernelTable kernels_with_gradients() {
  return {{"softmax", by_sequence(softmax_backward_kernel())},
          {"linear", by_sequence(linear_backward_kernel())}};
}

}  // namespace attncheck::loop
