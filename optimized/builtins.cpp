#include "optimized/builtins.h"

#include <algorithm>

#include "optimized/common/sequences.h"
#include "optimized/cuda/gpu.h"
#include "optimized/cuda_host/host.h"
#include "optimized/eigen/kernels.h"
#include "optimized/loop/kernels.h"
#include "optimized/simd/kernels.h"

namespace attncheck {
namespace {

Names every_form() {
  Names names = page_tables();
  std::ranges::copy(specialty_names(), std::back_inserter(names));
  return names;
}

Names caches_and_pools() {
  Names names = every_cache();
  names.emplace_back("quantized_pools");
  return names;
}

ImplementationPtr on_cpu(std::string name, std::string summary, KernelTable kernels,
                         KernelTable with_gradients = {}, Names asks_for = {}) {
  const bool takes_stored_types = contains(asks_for, "k_type");
  return make_implementation({.name = std::move(name),
                              .summary = std::move(summary),
                              .contract = Contract::strict(),
                              .keeps_promises = true,
                              .asks_for = std::move(asks_for),
                              .takes_stored_types = takes_stored_types},
                             std::move(kernels), std::move(with_gradients));
}

}  // namespace

const std::vector<ImplementationPtr>& builtin_implementations() {
  static const std::vector<ImplementationPtr> implementations = {
      on_cpu("loop", "plain scalar loops and recurrences", loop::kernels(),
             loop::kernels_with_gradients(), every_form()),
      on_cpu("eigen", "the whole-matrix form, on Eigen", eigen::kernels()),
      on_cpu("simd", "the tuned CPU kernels: tiled, vectorized and threaded", simd::kernels(),
             simd::kernels_with_gradients(), caches_and_pools()),
      cuda::gpu_implementation(),
      cuda::host::implementation(),
  };
  return implementations;
}

std::vector<ImplementationPtr> default_gate_implementations() {
  // Over nine cases in ten stay under it. The others are few but slow.
  constexpr int64_t kSmallCaseWork = 3'500'000;
  const ImplementationPtr brief = cuda::host::implementation({.work_limit = kSmallCaseWork});
  std::vector<ImplementationPtr> implementations = builtin_implementations();
  *std::ranges::find(implementations, brief->name(), &Implementation::name) = brief;
  return implementations;
}

}  // namespace attncheck
