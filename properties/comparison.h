// Implementations and saved results on one case, side by side.
#pragma once

#include <string>
#include <vector>

#include "judge/gpu_judge.h"
#include "judge/part.h"
#include "properties/gate/examine.h"

namespace attncheck {

struct SavedResult {
  std::string name;
  TensorMap outputs;
  Contract contract;
};

// Refuses a saved result that does not fit the problem, before any work. The venue may have
// stand-ins only if there are no candidates.
Comparison compare(const Problem& problem, const std::vector<Candidate>& candidates,
                   const std::vector<SavedResult>& saved, const Part& part = {},
                   const Venue& venue = {});

// Fails if any result failed, and passes only if all did.
void decide_comparisons(Report& report);

}  // namespace attncheck
