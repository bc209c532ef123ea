// A problem's answers and budgets, in the form in which a vector stores them.
#pragma once

#include "core/contract.h"
#include "core/problem.h"

namespace attncheck::golden {

// The case with `expected` and `budgets`. Throws InputError if it would make a poor vector:
// outside the contract's range, or with budgets that say nothing.
Case with_answers(const Problem& problem, const Contract& contract);

// Refuses a problem that is too big for 50 digits.
void require_affordable(const Problem& problem);

// With the defaults filled in, but for those of later parameters, which older suites lack.
Params params_to_store(const Problem& problem);

}  // namespace attncheck::golden
