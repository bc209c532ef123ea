#pragma once

#include "core/problem.h"

namespace attncheck::reference {

class Tape;

// Every `grad.*` of a problem that has gradients, as f64, from its variant's formula.
TensorMap differentiate(const Problem& problem, Tape& tape);

}  // namespace attncheck::reference
