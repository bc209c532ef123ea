// The `cuda-host` implementation: the CUDA kernels' own source, run on the CPU.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "core/implementation.h"
#include "optimized/cuda/device.h"
#include "optimized/cuda_host/shim.h"

namespace attncheck::cuda::host {

struct Options {
  // If not given, the schedules alternate from block to block.
  std::optional<Schedule> schedule;
  // Per run, as run_block() counts it. Larger cases, of more than about a second, are declined.
  int64_t work_limit = 500'000'000;
  int64_t grid_limit = INT32_MAX;
};

std::unique_ptr<Device> open_device(const Options& options);

ImplementationPtr implementation(const Options& options = {});

}  // namespace attncheck::cuda::host
