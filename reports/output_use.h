// Which optional outputs a kernel returned. One that it leaves out is not judged.
#pragma once

#include "reports/report.h"

namespace attncheck {

// Sums and minima only, so the order of adding does not matter.
void add_output_use(GateSummary& gate, const OutputUse& use);

inline bool is_erratic(const OutputUse& use) {
  return use.returned > 0 && use.left_out > 0;
}

// "returned lse in only 40 of 52 cases, ..."
std::string describe_erratic(const OutputUse& use);

// A line for each output that came only sometimes, and one for all that never came.
Names output_use_notes(const GateSummary& gate);

}  // namespace attncheck
