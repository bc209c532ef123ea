// The budgets of softmax attention with weight=sigmoid.
#pragma once

#include "reference/budgets/budgets.h"
#include "reference/budgets/softmax_gradient_row.h"

namespace attncheck::reference {

// Fills in the weight, its slope and their errors, for a pair that has its score's error.
void set_sigmoid_weight(const GradientModel& shared, Pair& pair);

ClosedForm sigmoid_budget(const Problem& problem, const Precision& precision);

}  // namespace attncheck::reference
