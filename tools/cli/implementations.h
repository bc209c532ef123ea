// From --impl, --precision and --require to the candidates that are judged.
#pragma once

#include <vector>

#include "properties/gate/examine.h"
#include "tools/cli/options.h"

namespace attncheck::cli {

// The oracle and the built-in implementations.
std::vector<ImplementationPtr> listed_implementations();

// Refuses one that is unknown, or unavailable on this machine.
ImplementationPtr open_implementation(const std::string& name);

// The named implementations, or with no name every available built-in one. Lists them, and the
// unavailable ones, in the report.
std::vector<Candidate> select_candidates(const Options& options, Report& report);

}  // namespace attncheck::cli
