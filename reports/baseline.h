// What changed between two runs.
#pragma once

#include "reports/merge.h"

namespace attncheck {

// What got worse comes first. Refuses reports of different commands.
Baseline compare_runs(const SavedReport& before, const Report& now);

}  // namespace attncheck
