// Where --oracle and the kernels' devices have a run judged.
#pragma once

#include <algorithm>
#include <mutex>
#include <optional>
#include <vector>

#include "optimized/cuda/gpu.h"
#include "optimized/cuda/one_context.h"
#include "properties/gate/examine.h"
#include "reference/gpu/venue.h"
#include "tools/cli/options.h"

namespace attncheck::cli {

inline std::unique_lock<std::mutex> reserve_context_of_cuda() {
  cuda::Context& context = *cuda::process_context();
  std::unique_lock lock(context.in_use);
  if (context.why_lost) {
    throw reference::gpu::NotCovered(*context.why_lost);
  }
  return lock;
}

// `chosen` is given where the caller's arrays have decided it.
inline reference::gpu::Venue venue_for(const Options& options,
                                       const std::vector<Candidate>& candidates,
                                       const std::optional<reference::gpu::Venue>& chosen = {}) {
  std::optional<int> gpu;
  for (const Candidate& candidate : candidates) {
    gpu = gpu ? gpu : reference::gpu::gpu_named(candidate.implementation->traits().device);
  }
  reference::gpu::Venue venue =
      chosen ? *chosen : reference::gpu::choose_venue(options.oracle, gpu);
  if (std::ranges::count(candidates, "cuda", &Candidate::name) > 0) {
    venue.reserve = reserve_context_of_cuda;
  }
  return venue;
}

}  // namespace attncheck::cli
