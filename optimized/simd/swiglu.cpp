#include "optimized/simd/feed_forward.h"
#include "optimized/simd/kernels.h"

namespace attncheck::simd {

void run_swiglu(const Problem& problem, const TensorMap& outputs) {
  const Swiglu layer{Scope(problem)};
  run_by_rows(problem, outputs, layer, layer.work_per_row());
}

}  // namespace attncheck::simd
