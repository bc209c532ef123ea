#include "reference/evaluate.h"
#include "reference/formulas/formulas.h"

namespace attncheck::reference {

TensorMap evaluate_f64(const Problem& problem, Perturber* perturber) {
  return evaluate_formula(problem, Arithmetic<double>(perturber));
}

}  // namespace attncheck::reference
