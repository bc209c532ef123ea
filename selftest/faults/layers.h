// The layers, on matrices whose rows are tokens. The composite ones nest the others.
#pragma once

#include <string>

#include "core/problem.h"
#include "selftest/faults/linear.h"

namespace attncheck::faults {

// The weights of one module, under its prefix.
struct Module {
  const Problem& problem;
  const Quirks& quirks;
  std::string prefix;

  Module child(const std::string& name) const { return {problem, quirks, prefix + name + "."}; }
  const Tensor* find(const std::string& name) const { return problem.find(prefix + name); }
  Matrix weight(const std::string& name) const { return Matrix(problem.input(prefix + name)); }

  // x·Wᵀ, for the tensor NAME.weight.
  Matrix project(const Matrix& x, const std::string& name) const;
};

Matrix unit_rms(Matrix x, float epsilon, const Quirks& quirks);
Matrix scale_channels(Matrix x, const Matrix& weight, const Quirks& quirks);
Matrix swiglu(const Matrix& x, const Module& module);

// One sequence. Its states begin at `first_state`, ordered by level and then by head.
Matrix fractal(const Matrix& x, const Module& module, int64_t heads, LinearStates& states,
               int64_t first_state);

// What a hybrid layer knows of one head of one sequence besides `x`.
struct HybridContext {
  Matrix keys;  // the past on entry, and the present on return
  Matrix values;
  Plane mask;
};

// One sequence, with a context for each head.
Matrix hybrid(const Matrix& x, const Module& module, const Params& params,
              std::vector<HybridContext>& contexts);

// Runs a layer that holds a hybrid one on each batch item, with its past and its mask.
void run_with_context(decltype(&hybrid) layer, const Problem& problem, const TensorMap& outputs,
                      const Quirks& quirks);

}  // namespace attncheck::faults
