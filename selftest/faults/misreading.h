// Faults in how a kernel loads its inputs, which act alike in every variant: indices that wrap or
// lose an offset at real sizes, and types that are too narrow for real values.
#pragma once

#include "core/problem.h"
#include "selftest/faults/quirks.h"

namespace attncheck::faults {

// The problem that a kernel with these quirks sees. The given tensors are left as they are.
Problem as_misread(Problem problem, const Quirks& quirks);

}  // namespace attncheck::faults
