// The start and the end of each closed form for gradients.
#pragma once

#include <algorithm>

#include "reference/budgets/budgets.h"
#include "reference/budgets/error_model.h"

namespace attncheck::reference {

inline ClosedForm empty_gradient_form(const Problem& problem) {
  ClosedForm form;
  for (const TensorSpec& spec : problem.output_specs) {
    if (is_gradient(spec.name)) {
      form.values[spec.name] = Tensor::zeros(DType::f64, spec.shape);
      form.allowances.outputs[spec.name] = allowance_for(spec);
    }
  }
  return form;
}

// Unless `tame`, a NaN or Inf was read. How far it spreads backward depends on a kernel's tiles.
inline void finish_gradient_form(ClosedForm& form, const std::vector<RangeWatch>& ranges,
                                 const Precision& precision, bool tame) {
  RangeWatch range;
  for (const RangeWatch& own : ranges) {
    range.merge(own);
  }
  form.allowances.out_of_range = range.overflow(precision);
  if (!tame) {
    form.values.clear();
    for (auto& [name, allowance] : form.allowances.outputs) {
      std::ranges::fill(allowance.budget, kUnjudged);
    }
  }
}

}  // namespace attncheck::reference
