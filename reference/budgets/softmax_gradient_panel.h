// The matrix products of softmax's backward pass, with their errors, for one panel of queries.
#pragma once

#include "reference/budgets/budgets.h"
#include "reference/budgets/softmax_gradient_row.h"

namespace attncheck::reference {

// Adds the panel's share of each gradient to `form`. False if a query reads something wild.
bool add_panel(const GradientModel& shared, const KeyHead& head, PanelPlace place, ClosedForm& form,
               RangeWatch& range);

}  // namespace attncheck::reference
