#pragma once

#include "core/problem.h"

namespace attncheck {

// The operations in the matrix products that a problem needs, a multiply-add counting as two. Keys
// that positions hide and absent cells do not count; keys that a mask or a bias hides do. Linear
// attention counts as its recurrence. A variant with no products has none.
double operation_count(const Problem& problem);

}  // namespace attncheck
