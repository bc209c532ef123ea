// One schema per variant, and the parts that the composite layers nest.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/binder.h"
#include "core/error.h"
#include "core/variant.h"

namespace attncheck::schemas {

using Kind = ParamSpec::Kind;
using enum DimTrait;
using TensorTrait::bounded, TensorTrait::follows_layout;

#define ATTNCHECK_VARIANT(name) Variant name();
#include "core/schemas/variants.inc"

// For a tensor whose axes depend on the case. Its variant's `declare` gives them.
inline const Names kAxesVary = {};

// q, k, v, x, out and cu_seqlens, with the other names that users have for them.
TensorSchema queries(Names axes);
TensorSchema keys(Names axes, std::vector<TensorTrait> traits = {});
TensorSchema values(Names axes);
TensorSchema hidden_states(Names axes, std::vector<TensorTrait> traits = {});
TensorSchema result(Names axes, std::vector<TensorTrait> traits = {});
TensorSchema sequence_offsets();
TensorSchema final_state(std::string name, Names axes, std::string feeds);

ParamSpec causal_param(std::string default_value);
ParamSpec scale_param(std::string default_value);

// Lets a kernel take q, k and v as core/stored/stored.h describes. `declare` calls the second, once
// it has bound those three.
Variant with_stored_inputs(Variant variant);
void declare_stored_inputs(Binder& binder);

// Checks the optional offsets of packed sequences along the dimension `length`, and binds N.
std::optional<std::vector<double>> declare_offsets(Binder& binder, const std::string& name,
                                                   const std::string& length);
// Declares cu_seqlens along L. Returns the dimension that counts the states: N if packed, else B.
std::string declare_sequences(Binder& binder);

// How many queries meet how many keys, in each batch item or packed sequence. One pair may stand
// for all batch items.
using Extents = std::vector<std::pair<double, double>>;
// Softmax's `indices` and `block_mask`.
void declare_key_selection(Binder& binder, const Extents& extents);
// Returns whether the case has `alibi_slopes`.
bool declare_slopes(Binder& binder);
// Softmax's `score_mod` and `mask_mod`.
ParamSpec mod_param(const char* name);
void declare_mods(Binder& binder, const Extents& extents);
std::vector<Specialty> softmax_specialties();

// Adds sigmoid weights and dropout to softmax's schema.
Variant with_weighting(Variant softmax);
// Declares `keep`, and refuses what has no meaning beside dropout or sigmoid weights.
void declare_weighting(Binder& binder);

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
std::vector<Dimension> lattice_dims(DimTrait of_time);

}  // namespace attncheck::schemas
