#pragma once

#include <filesystem>
#include <string>

#include "reports/report.h"

namespace attncheck {

std::string to_json_text(const Report& report);

void write_report(const std::filesystem::path& path, const Report& report);

}  // namespace attncheck
