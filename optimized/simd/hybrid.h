#pragma once

#include "optimized/common/operands.h"
#include "optimized/simd/rows.h"

namespace attncheck::simd {

// What a hybrid layer reads and writes beside `x` and `out`. Any may be null.
struct HybridContext {
  const Tensor* mask = nullptr;
  const Tensor* past_k = nullptr;
  const Tensor* past_v = nullptr;
  const Tensor* present_k = nullptr;
  const Tensor* present_v = nullptr;
};

HybridContext context_of(const Problem& problem, const TensorMap& outputs);

// `x` [B·L, C] holds `batch` sequences, and `out` may be `x`.
void hybrid(const Scope& weights, const Params& params, int64_t batch, const Rows& x,
            const Rows& out, const HybridContext& context = {});

}  // namespace attncheck::simd
