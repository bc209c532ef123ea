// The closed-form budgets of the cores. Each works from the inputs alone, in f64.
#pragma once

#include "core/contract.h"
#include "core/problem.h"
#include "core/slicing.h"
#include "reference/allowance.h"

namespace attncheck::reference {

struct ClosedForm {
  Allowances allowances;  // before add_output_rounding
  // The outputs, where working out the budget gives them too and every value read is finite.
  TensorMap values;
  // Some budgets and expected errors are lower bounds, which allow for coarser `values`.
  bool is_floor = false;
};

ClosedForm softmax_budget(const Problem& problem, const Precision& precision);
// Only for the precision of `strict`.
ClosedForm softmax_floor(const Problem& problem, const Precision& precision);
ClosedForm linear_budget(const Problem& problem, const Precision& precision);
ClosedForm gated_delta_budget(const Problem& problem, const Precision& precision);
ClosedForm rope_budget(const Problem& problem, const Precision& precision);
ClosedForm axial_contract_budget(const Problem& problem, const Precision& precision);

// The `values` of softmax_budget, in a third of the time.
TensorMap softmax_answers(const Problem& problem);

// Of each batch item and head.
Range rows_fitted_for_scale(const Problem& problem);

// Of the outputs `grad.*` alone.
ClosedForm softmax_gradient_budget(const Problem& problem, const Precision& precision);
ClosedForm linear_gradient_budget(const Problem& problem, const Precision& precision);

}  // namespace attncheck::reference
