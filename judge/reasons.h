// Why an output fails, in words.
#pragma once

#include <string>

#include "reports/report.h"

namespace attncheck {

// For an output with an element past its budget.
std::string budget_reason(const OutputScore& score);

// Whether its bias is past the limit.
bool leans(const OutputScore& score);

// For an output that leans, or whose grade is high.
std::string grade_reason(const OutputScore& score);

}  // namespace attncheck
