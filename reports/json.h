// The saved form of a report. report.schema.json describes it.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "reports/report.h"

namespace attncheck {

std::string to_json_text(const Report& report);

// Ignores keys that it does not know. Its errors name the file and the key.
Report read_report(const std::filesystem::path& path);

// Bytes that are not UTF-8, as in some file names and kernels' messages, become U+FFFD.
std::string as_utf8(std::string_view text);

}  // namespace attncheck
