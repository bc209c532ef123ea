// Quantized and latent inputs, for kernels that work on plain floating ones.
#pragma once

#include "core/implementation.h"

namespace attncheck {

// The values that the codes and scales stand for, in f32 or for an f64 `q` in f64. Of a paged cache
// only the slots in use are read, into pools that have no others.
Problem dequantized(const Problem& stored);

Kernel dequantizing(Kernel kernel);

// For a kernel that reads e4m3, q8_0 and latent caches where they lie. It gets a floating `q`, and
// each of `k` and `v` in one of those types with adjacent channels, or floating without a descale.
// Any other case, and packed sequences without pages, it gets dequantized.
Kernel dequantizing_all_but_caches(Kernel kernel);

}  // namespace attncheck
