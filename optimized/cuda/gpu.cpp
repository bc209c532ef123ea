#include "optimized/cuda/gpu.h"

#include "optimized/cuda/adapter.h"
#include "optimized/cuda/one_context.h"

namespace attncheck::cuda {

const std::shared_ptr<Context>& process_context() {
  static const auto context = std::make_shared<Context>();
  return context;
}

ImplementationPtr gpu_implementation() {
  const GpuSearch gpu = find_gpu();
  const Traits traits{.name = "cuda",
                      .summary = "the CUDA kernels, on a GPU",
                      .device = gpu.name.empty() ? "cuda" : "cuda (" + gpu.name + ")",
                      .unavailable = gpu.problem};
  return in_one_context(implementation_on(traits, [] { return open_gpu(); }), process_context());
}

}  // namespace attncheck::cuda
