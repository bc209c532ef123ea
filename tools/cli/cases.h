// What compare and run do with a case, whether it comes from files or from Python's arrays.
#pragma once

#include <functional>
#include <optional>

#include "properties/checks/execution.h"
#include "properties/comparison.h"
#include "tools/cli/options.h"

namespace attncheck::cli {

using ResultsFor = std::function<std::vector<SavedResult>(const Problem&)>;

// Without `results`, or with --impl, implementations are run. Without a venue, they decide it.
void compare_problems(const Options& options, const std::vector<Problem>& problems,
                      const ResultsFor& results, Report& report,
                      const std::optional<Venue>& venue = {});

// Refuses a case that the implementation does not support. The outputs are in the user's layout.
Execution run_problem(const Options& options, std::vector<Problem> problems);

}  // namespace attncheck::cli
