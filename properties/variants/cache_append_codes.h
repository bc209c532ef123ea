// The gate's cases of cache_append with pools of 8 bits.
#pragma once

#include <optional>
#include <string>

#include "properties/generators/draft.h"

namespace attncheck::suites {

inline constexpr const char* kQuantizedPools = "quantized_pools";

// The type of 8 bits that this case's pools have, unless --dtype names one for them.
std::optional<DType> draw_pool_type(Draft& draft);

// Adds `k` or `v`, its pool and its descale. A part of the tokens' elements are `usual` ones. With
// `any_bits` the pool also holds NaN and infinities.
void add_quantizing(Draft& draft, const std::string& tokens, const Shape& shape, const Shape& pool,
                    DType type, const Fill& usual, bool any_bits);

}  // namespace attncheck::suites
