// Where --oracle and the kernels' devices have a run judged.
#pragma once

#include <optional>
#include <vector>

#include "properties/gate/examine.h"
#include "reference/gpu/venue.h"
#include "tools/cli/options.h"

namespace attncheck::cli {

inline reference::gpu::Venue venue_for(const Options& options,
                                       const std::vector<Candidate>& candidates) {
  std::optional<int> gpu;
  for (const Candidate& candidate : candidates) {
    gpu = gpu ? gpu : reference::gpu::gpu_named(candidate.implementation->traits().device);
  }
  return reference::gpu::choose_venue(options.oracle, gpu);
}

}  // namespace attncheck::cli
