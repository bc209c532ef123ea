// One kernel per variant. Each is correct until its quirks name a fault.
#pragma once

#include "core/implementation.h"
#include "selftest/faults/quirks.h"

namespace attncheck::faults {

void run_softmax(const Problem& problem, const TensorMap& outputs, const Quirks& quirks);
void run_linear(const Problem& problem, const TensorMap& outputs, const Quirks& quirks);
void run_gated_delta(const Problem& problem, const TensorMap& outputs, const Quirks& quirks);
void run_rope(const Problem& problem, const TensorMap& outputs, const Quirks& quirks);
void run_axial_contract(const Problem& problem, const TensorMap& outputs, const Quirks& quirks);
void run_rmsnorm(const Problem& problem, const TensorMap& outputs, const Quirks& quirks);
void run_swiglu(const Problem& problem, const TensorMap& outputs, const Quirks& quirks);
void run_fractal(const Problem& problem, const TensorMap& outputs, const Quirks& quirks);
void run_hybrid(const Problem& problem, const TensorMap& outputs, const Quirks& quirks);
void run_transformer_layer(const Problem& problem, const TensorMap& outputs, const Quirks& quirks);
void run_axial(const Problem& problem, const TensorMap& outputs, const Quirks& quirks);

using Runner = decltype(&run_softmax);

void run_packed(Runner run, const Problem& packed, const TensorMap& outputs, const Quirks& quirks);

// These run the forward pass too.
void run_softmax_backward(const Problem& problem, const TensorMap& outputs, const Quirks& quirks);
void run_linear_backward(const Problem& problem, const TensorMap& outputs, const Quirks& quirks);

// The kernels of `traits.variants` with these quirks. They decline f64.
ImplementationPtr with_quirks(Traits traits, const Quirks& quirks, bool differentiates = false);

}  // namespace attncheck::faults
