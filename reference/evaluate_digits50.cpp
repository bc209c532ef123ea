#include <boost/multiprecision/cpp_bin_float.hpp>
#include <boost/multiprecision/eigen.hpp>

#include "reference/evaluate.h"
#include "reference/formulas/formulas.h"

namespace attncheck::reference {

TensorMap evaluate_digits50(const Problem& problem) {
  return evaluate_formula(problem, Arithmetic<boost::multiprecision::cpp_bin_float_50>());
}

}  // namespace attncheck::reference
