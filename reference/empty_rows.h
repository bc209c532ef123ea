// The parameter `empty_rows`: what a query that sees no key may give.
#pragma once

#include <vector>

#include "core/problem.h"
#include "reference/allowance.h"

namespace attncheck::reference {

// A budget that any finite number meets, and that stays finite when a few are added.
inline constexpr double kAnyFinite = 1e300;

bool frees_empty_rows(const Problem& problem);

// Whether each row of `out` sees neither a key nor a sink, as the reference's outputs show.
std::vector<bool> empty_rows_in(const TensorMap& expected);

// Under empty_rows=any, such a row may hold any finite numbers, and any lse. What it sends back is
// as arbitrary, so gradients are judged only if grad_out is 0 there.
void free_empty_rows(const Problem& problem, const TensorMap& expected, Allowances& allowances);

}  // namespace attncheck::reference
