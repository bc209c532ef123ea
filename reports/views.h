// The report for people. In every view, names and messages from users stay text.
#pragma once

#include <string>

#include "reports/report.h"

namespace attncheck {

// Ends with the verdict.
std::string to_terminal_text(const Report& report);

// A report without a verdict has a test case in error, so that it never shows as passed.
std::string to_junit_text(const Report& report);

// Short enough for a comment on a pull request.
std::string to_markdown_text(const Report& report);

// One page with no scripts, which loads nothing.
std::string to_html_text(const Report& report);

}  // namespace attncheck
