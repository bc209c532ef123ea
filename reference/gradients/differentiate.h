#pragma once

#include "core/problem.h"

namespace attncheck::reference {

class Tape;

// How many ways kernels have to compute a variant that round very differently. Form 0 is its
// formula.
size_t count_forms(const Problem& problem);

// Every `grad.*` of a problem that has gradients, as f64.
TensorMap differentiate(const Problem& problem, Tape& tape, size_t form = 0);

}  // namespace attncheck::reference
