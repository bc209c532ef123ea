// Rounding to the types of one byte, for kernels that write a cache.
#pragma once

#include <cstddef>

#include "core/problem.h"

namespace attncheck {

// The nearest code with ties to even, and the largest for anything beyond it.
std::byte saturated_code(DType type, float value);

// The `k_descale` or `v_descale` of a case of cache_append, or 1.
float descale_for(const Problem& problem, const std::string& tokens);

}  // namespace attncheck
