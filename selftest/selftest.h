// Proof that the gate works: it runs on kernels with planted faults and on correct controls.
#pragma once

#include "properties/gate/gate.h"

namespace attncheck {

// `only` selects faults and controls by name. Sets the report's summary and verdict.
void run_selftest(GateOptions options, const Names& only, Report& report);

// A fault or a control by its name, or null.
ImplementationPtr find_selftest_kernel(std::string_view name);

}  // namespace attncheck
