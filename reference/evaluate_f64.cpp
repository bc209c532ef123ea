#include "reference/evaluate.h"
#include "reference/formulas/formulas.h"
#include "reference/gradients/differentiate.h"
#include "reference/gradients/tape_of.h"

namespace attncheck::reference {

TensorMap evaluate_f64(const Problem& problem, Perturber* perturber) {
  return evaluate_formula(problem, Arithmetic<double>(perturber));
}

TensorMap evaluate_exact(const Problem& problem) {
  TensorMap outputs = problem.allocate_outputs();
  formula_of<double>(problem)(Arithmetic<double>(), problem, outputs);
  return outputs;
}

TensorMap differentiate_f64(const Problem& problem, Perturber* perturber, size_t form) {
  TapeOf<double> tape(perturber);
  return differentiate(problem, tape, form);
}

}  // namespace attncheck::reference
