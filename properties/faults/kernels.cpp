#include "properties/faults/kernels.h"

namespace attncheck::faults {
namespace {

Kernel kernel_of(Runner run, const Quirks& quirks) {
  return [run, quirks](const Problem& problem, const TensorMap& outputs) {
    if (problem.storage == DType::f64) {
      throw Unsupported("it computes in f32");
    }
    Quirks typed = quirks;
    typed.storage = problem.storage;
    if (problem.find("cu_seqlens") == nullptr) {
      run(problem, outputs, typed);
    } else if (outputs.contains("grad.sinks") || outputs.contains("grad.alibi_slopes")) {
      throw Unsupported("it sums no gradient over packed sequences");
    } else {
      run_packed(run, problem, outputs, typed);
    }
  };
}

}  // namespace

ImplementationPtr with_quirks(Traits traits, const Quirks& quirks, bool differentiates) {
  static const std::map<std::string, Runner> kKernels = {
      {"softmax", run_softmax},
      {"linear", run_linear},
      {"gated_delta", run_gated_delta},
      {"rope", run_rope},
      {"axial_contract", run_axial_contract},
      {"rmsnorm", run_rmsnorm},
      {"swiglu", run_swiglu},
      {"fractal", run_fractal},
      {"hybrid", run_hybrid},
      {"transformer_layer", run_transformer_layer},
      {"axial", run_axial}};

  static const std::map<std::string, Runner> kBackwardKernels = {{"softmax", run_softmax_backward},
                                                                 {"linear", run_linear_backward}};

  KernelTable table;
  KernelTable with_gradients;
  for (const std::string& variant : traits.variants) {
    table[variant] = kernel_of(kKernels.at(variant), quirks);
    if (differentiates) {
      with_gradients[variant] = kernel_of(kBackwardKernels.at(variant), quirks);
    }
  }
  return make_implementation(std::move(traits), std::move(table), std::move(with_gradients));
}

}  // namespace attncheck::faults
