// The `eigen` back end: each variant as products of whole matrices.
#pragma once

#include "core/implementation.h"

namespace attncheck::eigen {

Kernel softmax_kernel();
Kernel linear_kernel();
Kernel rope_kernel();
Kernel axial_contract_kernel();
Kernel rmsnorm_kernel();
Kernel swiglu_kernel();
Kernel fractal_kernel();
Kernel hybrid_kernel();
Kernel transformer_layer_kernel();
Kernel axial_kernel();

inline KernelTable kernels() {
  return {{"softmax", softmax_kernel()},
          {"linear", linear_kernel()},
          {"rope", rope_kernel()},
          {"axial_contract", axial_contract_kernel()},
          {"rmsnorm", rmsnorm_kernel()},
          {"swiglu", swiglu_kernel()},
          {"fractal", fractal_kernel()},
          {"hybrid", hybrid_kernel()},
          {"transformer_layer", transformer_layer_kernel()},
          {"axial", axial_kernel()}};
}

}  // namespace attncheck::eigen
