// From --impl, --precision and --require to the candidates that are judged.
#pragma once

#include <vector>

#include "properties/gate/gate.h"
#include "tools/cli/options.h"

namespace attncheck::cli {

// The oracle and the built-in implementations.
std::vector<ImplementationPtr> listed_implementations();

// Refuses one that is unknown, unavailable on this machine, or does not load.
ImplementationPtr open_implementation(const std::string& name, const Options& options);

// The named implementations, or with no name every available built-in one. Lists them, and the
// unavailable ones, in the report.
std::vector<Candidate> select_candidates(const Options& options, Report& report);

// Steers the generators by the types, shapes and conventions that users' kernels declare. Where two
// disagree the first wins, and the other skips what it cannot take.
void follow_declarations(const std::vector<Candidate>& candidates, GateOptions& gate);

}  // namespace attncheck::cli
