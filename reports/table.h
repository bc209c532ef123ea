#pragma once

#include <string>
#include <vector>

#include "core/names.h"

namespace attncheck {

// Rows of cells, in columns as wide as their contents.
std::string format_table(const std::vector<Names>& rows);

}  // namespace attncheck
