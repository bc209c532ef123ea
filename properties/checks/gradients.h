// Properties of a backward pass.
#pragma once

#include "properties/checks/trial.h"

namespace attncheck {

// With `grad_out` on just the outputs that cannot see something, its gradient is exactly 0.
Check hidden_gradients(Subject& subject);
Check gradient_linearity(Subject& subject);

}  // namespace attncheck
