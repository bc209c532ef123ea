#pragma once

#include "core/problem.h"

namespace attncheck::reference {

// Of a softmax problem: [B,Hq,Lq,Lk], true where the query sees the key.
Tensor visible_pairs(const Problem& problem);

}  // namespace attncheck::reference
