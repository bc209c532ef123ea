#pragma once

#include <cstdio>
#include <string_view>

#include "reports/text.h"

namespace attncheck {

// A line on standard error. That it cannot be written is no reason to lose a run.
inline void tell(std::string_view message) {
  std::fputs(("attncheck: " + printable(message) + "\n").c_str(), stderr);
}

}  // namespace attncheck
