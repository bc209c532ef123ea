// The kernels' primitives on a GPU. on_host.h mirrors this file.
#pragma once

#include <cstdint>
#include <cstring>

#include "reference/gpu/operations.h"

#define ATTNCHECK_ORACLE_TARGET on_gpu
#define ATTNCHECK_IN_KERNEL __device__ __forceinline__
#define ATTNCHECK_UNROLLED _Pragma("unroll")

namespace attncheck::reference::gpu::on_gpu {

ATTNCHECK_IN_KERNEL int thread_in_block() {
  return static_cast<int>(threadIdx.x);
}

template <class T>
ATTNCHECK_IN_KERNEL T& block_memory() {
  __shared__ T memory;
  return memory;
}

ATTNCHECK_IN_KERNEL void meet_block() {
  __syncthreads();
}

// The whole warp calls it, and each lane gets the result. T::merge is commutative.
template <class T>
ATTNCHECK_IN_KERNEL T merged_over_warp(T own) {
  static_assert(sizeof(T) % sizeof(uint32_t) == 0);
  for (int distance = 1; distance < kWarp; distance *= 2) {
    uint32_t words[sizeof(T) / sizeof(uint32_t)];
    memcpy(words, &own, sizeof(T));
    ATTNCHECK_UNROLLED
    for (uint32_t& word : words) {
      word = __shfl_xor_sync(0xffffffffU, word, distance);
    }
    T other;
    memcpy(&other, words, sizeof(T));
    own.merge(other);
  }
  return own;
}

ATTNCHECK_IN_KERNEL double multiply_add(double a, double b, double c) {
  return fma(a, b, c);
}

ATTNCHECK_IN_KERNEL float multiply_add(float a, float b, float c) {
  return fmaf(a, b, c);
}

ATTNCHECK_IN_KERNEL void add_atomically(double& sum, double term) {
  atomicAdd(&sum, term);
}

// To the size of `value`. Sizes are ordered as their bits are, with NaN last.
ATTNCHECK_IN_KERNEL void raise_atomically(double& largest, double value) {
  auto* bits = reinterpret_cast<unsigned long long*>(&largest);
  const auto own = static_cast<unsigned long long>(__double_as_longlong(value)) << 1 >> 1;
  // It only grows, so an old value costs no more than a needless atomic.
  if (own > *bits) {
    atomicMax(bits, own);
  }
}

}  // namespace attncheck::reference::gpu::on_gpu
