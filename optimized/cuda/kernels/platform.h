// The kernels in this folder are compiled twice: by nvcc for the GPU, and by the host's compiler
// against the shim. Each side supplies the same primitives, in a namespace of its own.
//
// A kernel is a class with blocks(arguments), run(arguments, block), kSharedBytes, and
// kResidentBlocks: how many blocks must fit on a multiprocessor, which caps the registers.
#pragma once

#ifdef __CUDACC__
#include "optimized/cuda/kernels/ptx.cuh"
#else
#include "optimized/cuda_host/primitives.h"
#endif

#include <cmath>
#include <type_traits>

#include "optimized/cuda/operations.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

inline constexpr int kWarp = 32;
inline constexpr int kThreads = 128;  // in every block

template <class T>
ATTNCHECK_ANYWHERE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
ATTNCHECK_ANYWHERE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// `count`, brought into 0..most.
ATTNCHECK_DEVICE int clip(int64_t count, int most) {
  return static_cast<int>(greater<int64_t>(0, lesser<int64_t>(count, most)));
}

// Takes the fastest-running coordinate off a row-major position.
ATTNCHECK_DEVICE int64_t peel(int64_t& position, int64_t size) {
  const int64_t rest = position / size;
  const int64_t coordinate = position - rest * size;
  position = rest;
  return coordinate;
}

ATTNCHECK_DEVICE int lane_index() {
  return thread_index() % kWarp;
}

ATTNCHECK_DEVICE int warp_index() {
  return thread_index() / kWarp;
}

// Over each run of `lanes` threads, a power of two. The whole warp must call these.
ATTNCHECK_DEVICE float sum_across(int lanes, float value) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    value += shuffle_xor(value, distance);
  }
  return value;
}

ATTNCHECK_DEVICE float max_across(int lanes, float value) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = fmaxf(value, shuffle_xor(value, distance));
  }
  return value;
}

ATTNCHECK_DEVICE bool is_finite(float value) {
  return fabsf(value) < INFINITY;
}

// A hidden term enters a sum as 0·v, whose sign follows v. This keeps it out of the result's bits.
ATTNCHECK_DEVICE float without_negative_zero(float value) {
  return value + 0.0F;
}

// Written so that lanes do not diverge.
ATTNCHECK_DEVICE float elu1(float x) {
  return fmaxf(x, 0) + expf(x > 0 ? 0 : x);
}

// Calls step(size), with a constant if it is kFull. Tests against the size then drop out of the
// usual case, and the compiler can start loads ahead of the arithmetic. For cuda-host a second copy
// of the code would only lengthen the build.
template <int kFull, class Step>
ATTNCHECK_DEVICE void with_size(int size, Step step) {
  if (kGainsFromConstants && size == kFull) {
    step(std::integral_constant<int, kFull>());
  } else {
    step(size);
  }
}

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
