// The `simd` back end: tiled kernels in f32, on the vector routines of tiles/.
#pragma once

#include "core/implementation.h"

namespace attncheck::simd {

#define ATTNCHECK_VARIANT(name) void run_##name(const Problem& problem, const TensorMap& outputs);
#include "optimized/simd/variants.inc"

// These run the forward pass too.
#define ATTNCHECK_VARIANT(name) \
  void run_##name##_backward(const Problem& problem, const TensorMap& outputs);
#include "optimized/simd/backward_variants.inc"

// Each one declines f64 storage.
KernelTable kernels();
KernelTable kernels_with_gradients();

}  // namespace attncheck::simd
