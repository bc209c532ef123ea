// The primitives of on_gpu.cuh, on the shim that runs a block's threads as fibers. Blocks run one
// after another, so nothing needs to be atomic.
#pragma once

#include <cmath>

#include "optimized/cuda_host/shim.h"
#include "reference/gpu/operations.h"

#define ATTNCHECK_ORACLE_TARGET on_host
#define ATTNCHECK_IN_KERNEL inline
#define ATTNCHECK_UNROLLED

namespace attncheck::reference::gpu::on_host {

inline int thread_in_block() {
  return cuda::host::running.thread;
}

template <class T>
T& block_memory() {
  if (sizeof(T) > static_cast<size_t>(cuda::host::running.shared_bytes)) {
    fail_out_of_bounds(sizeof(T), cuda::host::running.shared_bytes);
  }
  return *reinterpret_cast<T*>(cuda::host::running.shared);
}

inline void meet_block() {
  cuda::host::meet_block(false);
}

// In the order of the GPU's exchanges.
template <class T>
void merge_lanes(void* const* lanes) {
  const auto of = [&](int lane) -> T& { return *static_cast<T*>(lanes[lane]); };
  for (int distance = 1; distance < kWarp; distance *= 2) {
    for (int lane = 0; lane < kWarp; lane += 2 * distance) {
      of(lane).merge(of(lane + distance));
    }
  }
  for (int lane = 1; lane < kWarp; ++lane) {
    of(lane) = of(0);
  }
}

template <class T>
T merged_over_warp(T own) {
  cuda::host::meet_warp(merge_lanes<T>, &own);
  return own;
}

template <class T>
T multiply_add(T a, T b, T c) {
  return a * b + c;
}

inline void add_atomically(double& sum, double term) {
  sum += term;
}

inline void raise_atomically(double& largest, double value) {
  largest = larger_or_nan(largest, std::abs(value));
}

}  // namespace attncheck::reference::gpu::on_host
