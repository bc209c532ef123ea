// Whether the gate's own advice would let a planted fault through.
#pragma once

#include <optional>
#include <string>

#include "properties/gate/gate.h"
#include "selftest/faults/catalogue.h"

namespace attncheck {

// A contract that was advised in `gate`, and under which the fault passes the same gate. For a
// fault that is itself a rounding, that is the right advice, and nothing is returned.
std::optional<std::string> advice_that_hides(const FaultyKernel& fault, const Candidate& candidate,
                                             const GateSummary& gate, GateOptions options);

}  // namespace attncheck
