#include "optimized/simd/feed_forward.h"
#include "optimized/simd/kernels.h"

namespace attncheck::simd {

void run_rmsnorm(const Problem& problem, const TensorMap& outputs) {
  const RowNorm norm = RowNorm::rms(problem.input("weight"), problem.params.real("epsilon"));
  run_by_rows(problem, outputs, norm, problem.dim("C"));
}

}  // namespace attncheck::simd
