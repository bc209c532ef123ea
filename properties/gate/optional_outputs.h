// The outputs that a kernel may leave out, such as `lse`, over all cases of a run.
#pragma once

#include "properties/gate/plan.h"

namespace attncheck {

void count_optional_outputs(int64_t number, const Problem& problem, const Candidate& candidate,
                            const Examination& exam, GateSummary& summary);

// Leaving an output out of only some results is a way to skip.
void fail_erratic_outputs(const Plan& plan, GateSummary& summary);

}  // namespace attncheck
