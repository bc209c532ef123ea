#include "optimized/simd/kernels.h"

#include "optimized/common/dequantized.h"
#include "optimized/common/operands.h"
#include "optimized/common/packing.h"

namespace attncheck::simd {
namespace {

KernelTable in_f32(KernelTable table) {
  for (auto& [variant, kernel] : table) {
    kernel = by_storage(dequantizing_all_but_caches(by_sequence(kernel)),
                        [](const Problem&, const TensorMap&) {
                          throw Unsupported("it computes in f32, so it does not take f64");
                        });
  }
  return table;
}

}  // namespace

KernelTable kernels() {
  return in_f32({
#define ATTNCHECK_VARIANT(name) {#name, run_##name},
#include "optimized/simd/variants.inc"
  });
}

KernelTable kernels_with_gradients() {
  return in_f32({
#define ATTNCHECK_VARIANT(name) {#name, run_##name##_backward},
#include "optimized/simd/backward_variants.inc"
  });
}

}  // namespace attncheck::simd
