// Kernels that are right on a first call, and wrong in what they remember of it.
#pragma once

#include "selftest/faults/catalogue.h"

namespace attncheck::faults {

inline constexpr const char* kMemory = "memory";

std::vector<FaultyKernel> memory_faults();

}  // namespace attncheck::faults
