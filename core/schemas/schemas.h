// One schema per variant, and the parts that the composite layers nest.
#pragma once

#include <string>

#include "core/binder.h"
#include "core/error.h"
#include "core/variant.h"

namespace attncheck::schemas {

using Kind = ParamSpec::Kind;

Variant softmax();
Variant linear();
Variant rope();
Variant axial_contract();
Variant rmsnorm();
Variant swiglu();
Variant fractal();
Variant hybrid();
Variant transformer_layer();
Variant axial();

// These three expect the dimension C to be bound.
void declare_swiglu_weights(Binder& binder, const std::string& prefix);
void declare_fractal_weights(Binder& binder, const std::string& prefix, const Params& params);
void declare_hybrid_weights(Binder& binder, const std::string& prefix);

// The mask, the past and the outputs of the hybrid layer.
void declare_hybrid_context(Binder& binder);

// Declares `x` as [...,C] and returns its axes.
Names declare_rows(Binder& binder);

// Declares `x` as [B,(T,)A0,...,C], `valid` and `out`. Returns the lattice's axes.
Names declare_lattice(Binder& binder);

}  // namespace attncheck::schemas
