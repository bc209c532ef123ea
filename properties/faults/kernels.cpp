#include "properties/faults/kernels.h"

namespace attncheck::faults {

ImplementationPtr with_quirks(Traits traits, const Quirks& quirks) {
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

  KernelTable table;
  for (const std::string& variant : traits.variants) {
    const auto run = kKernels.at(variant);
    table[variant] = [run, quirks](const Problem& problem, const TensorMap& outputs) {
      if (problem.storage == DType::f64) {
        throw Unsupported("it computes in f32");
      }
      Quirks typed = quirks;
      typed.storage = problem.storage;
      if (problem.find("cu_seqlens") != nullptr) {
        run_packed(run, problem, outputs, typed);
      } else {
        run(problem, outputs, typed);
      }
    };
  }
  return make_implementation(std::move(traits), std::move(table));
}

}  // namespace attncheck::faults
