#include <limits>

#include "reference/evaluate.h"
#include "reference/formulas/formulas.h"
#include "reference/gradients/differentiate.h"
#include "reference/gradients/tape_of.h"

namespace attncheck::reference {

static_assert(std::numeric_limits<long double>::digits >= 64,
              "judging f64 kernels needs a long double that is wider than double");

TensorMap evaluate_extended(const Problem& problem) {
  return evaluate_formula(problem, Arithmetic<long double>());
}

TensorMap differentiate_extended(const Problem& problem) {
  TapeOf<long double> tape;
  return differentiate(problem, tape);
}

}  // namespace attncheck::reference
