#pragma once

#include <vector>

#include "core/implementation.h"

namespace attncheck {

// Every built-in implementation under test, available on this machine or not.
const std::vector<ImplementationPtr>& builtin_implementations();

}  // namespace attncheck
