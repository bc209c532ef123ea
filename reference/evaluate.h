// The formulas in each number type. Unless stated, every output comes back as f64.
#pragma once

#include "core/problem.h"

namespace attncheck::reference {

class Perturber;

TensorMap evaluate_digits50(const Problem& problem);
TensorMap evaluate_extended(const Problem& problem);
TensorMap evaluate_f64(const Problem& problem, Perturber* perturber = nullptr);

// Of an exact variant. Each output has its own type, so that it keeps every bit.
TensorMap evaluate_exact(const Problem& problem);

// The outputs `grad.*` of a problem that has them. The functions above take one that has none.
TensorMap differentiate_digits50(const Problem& problem);
TensorMap differentiate_extended(const Problem& problem);
TensorMap differentiate_f64(const Problem& problem, Perturber* perturber = nullptr,
                            size_t form = 0);

}  // namespace attncheck::reference
