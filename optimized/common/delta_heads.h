// gated_delta's `qk_norm` and its groups of value heads, for kernels that know of neither.
#pragma once

#include "core/implementation.h"

namespace attncheck {

// Normalizes q and k and repeats them for each value head before `kernel` runs, as a model's own
// code does.
Kernel on_plain_delta_heads(Kernel kernel);

}  // namespace attncheck
