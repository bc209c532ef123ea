#pragma once

#include <string>

#include "reports/report.h"

namespace attncheck {

// The report as plain text, ending with the verdict.
std::string to_terminal_text(const Report& report);

}  // namespace attncheck
