#include "selftest/faults/kernels.h"

#include "selftest/faults/autograd/variants.h"
#include "selftest/faults/misreading.h"

namespace attncheck::faults {
namespace {

template <Runner forward, Var (*record)(Graph&)>
void run_with_autograd(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  forward(problem, outputs, quirks);
  Graph graph(problem, quirks);
  graph.differentiate(record(graph), outputs);
}

Kernel kernel_of(Runner run, const Quirks& quirks) {
  return [run, quirks](const Problem& given, const TensorMap& outputs) {
    if (given.storage == DType::f64) {
      throw Unsupported("it computes in f32");
    }
    const Problem problem = as_misread(given, quirks);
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

  static const std::map<std::string, Runner> kBackwardKernels = {
      {"softmax", run_softmax_backward},
      {"linear", run_linear_backward},
      {"gated_delta", run_with_autograd<run_gated_delta, gated_delta_graph>},
      {"rope", run_with_autograd<run_rope, rope_graph>},
      {"axial_contract", run_with_autograd<run_axial_contract, axial_contract_graph>},
      {"rmsnorm", run_with_autograd<run_rmsnorm, rmsnorm_graph>},
      {"swiglu", run_with_autograd<run_swiglu, swiglu_graph>},
      {"fractal", run_with_autograd<run_fractal, fractal_graph>},
      {"hybrid", run_with_autograd<run_hybrid, hybrid_graph>},
      {"transformer_layer", run_with_autograd<run_transformer_layer, transformer_layer_graph>},
      {"axial", run_with_autograd<run_axial, axial_graph>}};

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
