// Quantized and latent inputs, for kernels that work on plain floating ones.
#pragma once

#include "core/implementation.h"

namespace attncheck {

// The values that the codes and scales stand for, in f32 or for an f64 `q` in f64. Of a paged cache
// only the slots in use are read, into pools that have no others.
Problem dequantized(const Problem& stored);

Kernel dequantizing(Kernel kernel);

}  // namespace attncheck
