#pragma once

#include <vector>

#include "core/implementation.h"

namespace attncheck {

// Every built-in implementation under test, available on this machine or not.
const std::vector<ImplementationPtr>& builtin_implementations();

// The same, with `cuda-host` declining all but small cases, so that a default `check` stays quick.
std::vector<ImplementationPtr> default_gate_implementations();

}  // namespace attncheck
