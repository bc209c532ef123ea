// What a gated_delta kernel does about qk_norm and groups of value heads before its recurrence.
#pragma once

#include <span>

#include "core/problem.h"
#include "selftest/faults/quirks.h"

namespace attncheck::faults {

// What qk_norm multiplies a row by.
float norm_factor(std::span<const float> row, const Quirks& quirks);

// With q and k normalized if the case says so, and repeated for each value head.
Problem with_plain_heads(Problem problem, const Quirks& quirks);

}  // namespace attncheck::faults
