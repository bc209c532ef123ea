// Reading out the dropout pattern that a kernel draws for itself.
#pragma once

#include <optional>

#include "judge/dropout_pattern.h"
#include "properties/checks/execution.h"

namespace attncheck {

struct PatternReading {
  // If a call was skipped or failed, how, and then there is nothing else.
  std::optional<RunResult> mishap;
  Problem problem;  // with the kernel's pattern as `keep`
  std::optional<PatternFault> fault = {};
  bool tested = false;  // some weight is visible
};

// With all scores equal and one-hot values, an element of `out` is 0 just where its weight was
// dropped, and no weight is faint. That takes a call for each Dv keys.
PatternReading read_pattern(const Implementation& implementation, const Contract& contract,
                            const Problem& problem);

// The same with its tests: the rate, independence, and three more calls for the seed.
PatternReading test_pattern(const Implementation& implementation, const Contract& contract,
                            const Problem& problem);

// The problem as its result is judged: with the kernel's pattern, if it draws one that can be read.
Problem under_own_pattern(const Implementation& implementation, const Contract& contract,
                          const Problem& problem);

// Whether a kernel has to draw for `derived` what it drew for `read`, wherever a weight is visible.
bool shares_pattern(const Problem& derived, const Problem& read);

}  // namespace attncheck
