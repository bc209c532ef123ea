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

Names kernel_variants() {
  return {
#define ATTNCHECK_VARIANT(name) #name,
#include "selftest/faults/variants.inc"
  };
}

Names specialties_of(std::string_view variant) {
  Names names;
  for (const Specialty& specialty : find_variant(variant).specialties) {
    names.push_back(specialty.name);
  }
  return names;
}

Names autograd_variants() {
  return {
#define ATTNCHECK_VARIANT(name) #name,
#include "selftest/faults/autograd/variants.inc"
  };
}

ImplementationPtr with_quirks(Traits traits, const Quirks& quirks, bool differentiates) {
  static const std::map<std::string, Runner> kKernels = {
#define ATTNCHECK_VARIANT(name) {#name, run_##name},
#include "selftest/faults/variants.inc"
  };
  static const std::map<std::string, Runner> kBackwardKernels = {
#define ATTNCHECK_VARIANT(name) {#name, run_##name##_backward},
#include "selftest/faults/backward_variants.inc"
#define ATTNCHECK_VARIANT(name) {#name, run_with_autograd<run_##name, name##_graph>},
#include "selftest/faults/autograd/variants.inc"
  };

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
