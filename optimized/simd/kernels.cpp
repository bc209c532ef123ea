#include "optimized/simd/kernels.h"

#include "optimized/common/operands.h"
#include "optimized/common/packing.h"

namespace attncheck::simd {
namespace {

KernelTable in_f32(KernelTable table) {
  for (auto& [variant, kernel] : table) {
    kernel = by_storage(by_sequence(kernel), [](const Problem&, const TensorMap&) {
      throw Unsupported("it computes in f32, so it does not take f64");
    });
  }
  return table;
}

}  // namespace

KernelTable kernels() {
  return in_f32({{"softmax", run_softmax},
                 {"linear", run_linear},
                 {"gated_delta", run_gated_delta},
                 {"rope", run_rope},
                 {"axial_contract", run_axial_contract},
                 {"rmsnorm", run_rmsnorm},
                 {"swiglu", run_swiglu},
                 {"fractal", run_fractal},
                 {"hybrid", run_hybrid},
                 {"transformer_layer", run_transformer_layer},
                 {"axial", run_axial}});
}

KernelTable kernels_with_gradients() {
  return in_f32({{"softmax", run_softmax_backward}, {"linear", run_linear_backward}});
}

}  // namespace attncheck::simd
