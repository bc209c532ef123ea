#pragma once

#include "optimized/common/operands.h"
#include "optimized/simd/linear.h"
#include "optimized/simd/projection.h"

namespace attncheck::simd {

// `x` [B·L, C] holds `batch` sequences, and `out` may be `x`.
void fractal(const Scope& weights, const Params& params, int64_t batch, const Rows& x,
             const Rows& out, const StateTensors& initial = {}, const StateTensors& final = {});

}  // namespace attncheck::simd
