// The `simd` back end: tiled kernels in f32, on the vector routines of tiles/.
#pragma once

#include "core/implementation.h"

namespace attncheck::simd {

void run_softmax(const Problem& problem, const TensorMap& outputs);
void run_linear(const Problem& problem, const TensorMap& outputs);
void run_gated_delta(const Problem& problem, const TensorMap& outputs);
void run_rope(const Problem& problem, const TensorMap& outputs);
void run_axial_contract(const Problem& problem, const TensorMap& outputs);
void run_rmsnorm(const Problem& problem, const TensorMap& outputs);
void run_swiglu(const Problem& problem, const TensorMap& outputs);
void run_fractal(const Problem& problem, const TensorMap& outputs);
void run_hybrid(const Problem& problem, const TensorMap& outputs);
void run_transformer_layer(const Problem& problem, const TensorMap& outputs);
void run_axial(const Problem& problem, const TensorMap& outputs);

// These run the forward pass too.
void run_softmax_backward(const Problem& problem, const TensorMap& outputs);
void run_linear_backward(const Problem& problem, const TensorMap& outputs);

// Each one declines f64 storage.
KernelTable kernels();
KernelTable kernels_with_gradients();

}  // namespace attncheck::simd
