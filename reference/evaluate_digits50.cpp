#include <boost/multiprecision/cpp_bin_float.hpp>
#include <boost/multiprecision/eigen.hpp>

#include "reference/evaluate.h"
#include "reference/formulas/formulas.h"
#include "reference/gradients/differentiate.h"
#include "reference/gradients/tape_of.h"

namespace attncheck::reference {

TensorMap evaluate_digits50(const Problem& problem) {
  return evaluate_formula(problem, Arithmetic<boost::multiprecision::cpp_bin_float_50>());
}

TensorMap differentiate_digits50(const Problem& problem) {
  TapeOf<boost::multiprecision::cpp_bin_float_50> tape;
  return differentiate(problem, tape);
}

}  // namespace attncheck::reference
