// cache_append into pools of 8 bits.
#pragma once

#include <string>
#include <vector>

#include "selftest/faults/catalogue.h"

namespace attncheck::faults {

// The input `k` or `v` in the type of its pool, as a correct kernel makes it.
Tensor tokens_for_pool(const Problem& problem, const std::string& tokens);

std::vector<FaultyKernel> quantizing_append_faults();
std::vector<ImplementationPtr> quantizing_append_controls();

}  // namespace attncheck::faults
