// Budgets for layers, where worst-case bounds grow useless: run the formula many times with its
// roundings perturbed as the contract allows, and measure the spread.
#pragma once

#include "core/contract.h"
#include "core/problem.h"
#include "reference/allowance.h"

namespace attncheck::reference {

// Of the gradients alone, if the problem has them.
Allowances ensemble_budget(const Problem& problem, const Precision& precision);

}  // namespace attncheck::reference
