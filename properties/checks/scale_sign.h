#pragma once

#include "properties/checks/trial.h"

namespace attncheck {

// Negating both q and the scale leaves every score as it is. A kernel that masks with -inf before
// it scales, as PyTorch's causal one does, then gives NaN.
Check scale_sign(Subject& subject);

}  // namespace attncheck
