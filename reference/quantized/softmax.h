// Softmax's budgets for a kernel that quantizes inside. docs/budgets.md derives them.
#pragma once

#include "core/contract.h"
#include "core/problem.h"
#include "reference/allowance.h"
#include "reference/quantized/extents.h"

namespace attncheck::reference {

// Adds what quantizing costs to the closed form of `out` and `lse`, before add_output_rounding.
// Gradients, dropout, sigmoid weights and score_mod are left without a budget.
void add_quantized_softmax(const Problem& problem, const Precision& precision,
                           const InputExtents& extents, Allowances& allowances);

// How much further quantizing can take an output past the range of its values.
struct Overshoot {
  Overshoot(const Problem& call, const Precision& precision);

  // Relative to the ends of the range, for a row of so many keys.
  double relative(double keys) const;

  double unit = 0;
  double per_key = 0;
  double absolute = 0;
  bool loses_weight = false;  // so the range holds 0
};

}  // namespace attncheck::reference
