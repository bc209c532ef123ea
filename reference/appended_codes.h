// What cache_append stores in a pool of 8 bits: each element over its descale, at the nearest code.
#pragma once

#include <string>

#include "core/problem.h"

namespace attncheck::reference {

// The input `k` or `v` in the type of its pool.
Tensor tokens_as_stored(const Problem& problem, const std::string& tokens);

// The answers of an exact variant, with the result's own code wherever that is right too.
TensorMap answers_nearest_to(const TensorMap& got, const Problem& problem, TensorMap answers);

}  // namespace attncheck::reference
