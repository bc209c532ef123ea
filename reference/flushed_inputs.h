// What a matrix unit that reads f16 subnormals as 0 does to a result.
#pragma once

#include "core/problem.h"
#include "reference/allowance.h"

namespace attncheck::reference {

// Widens finished closed-form allowances by how far the answers move when inputs are flushed.
void allow_for_flushed_inputs(const Problem& problem, const TensorMap& expected,
                              Allowances& allowances);

}  // namespace attncheck::reference
