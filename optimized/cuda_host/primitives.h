// The primitives of optimized/cuda/kernels/ptx.cuh, on the shim.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"
#include "optimized/cuda_host/host.h"
#include "optimized/cuda_host/shim.h"

#define ATTNCHECK_TARGET host
#define ATTNCHECK_DEVICE inline
#define ATTNCHECK_ANYWHERE inline
#define ATTNCHECK_UNROLL
#define ATTNCHECK_KEEP_LOOP

namespace attncheck::cuda::host {

inline void check_bounds(const char* space, int64_t index, int64_t count, int64_t size) {
  ++running.work;
  if (index < 0 || index + count > size) [[unlikely]] {
    fault("{} memory is accessed out of bounds, at element {} of {}", space, index, size);
  }
}

inline void check_alignment(const void* pointer, int bytes) {
  if (reinterpret_cast<uintptr_t>(pointer) % bytes != 0) [[unlikely]] {
    fault("{} access of {} bytes is misaligned", "an", bytes);
  }
}

inline int thread_index() {
  return running.thread;
}

inline int fresh_thread_index() {
  return running.thread;
}

inline std::byte* shared_memory(int offset, int bytes) {
  check_bounds("the block's shared", offset, bytes, running.shared_bytes);
  return running.shared + offset;
}

inline void sync_block() {
  meet_block(false);
}

inline bool sync_block_any(bool vote) {
  return meet_block(vote);
}

float shuffle_xor(float value, int distance);

inline float exp2_flushed(float x) {
  constexpr float kLowestNormalExponent = -126;
  return x < kLowestNormalExponent ? 0 : std::exp2(x);
}

template <DType kType>
float widen(uint16_t bits) {
  return kType == DType::f16 ? from_f16_bits(bits) : from_bf16_bits(bits);
}

template <DType kType>
uint32_t pack(float low, float high) {
  const auto bits = kType == DType::f16 ? to_f16_bits : to_bf16_bits;
  return bits(low) | uint32_t{bits(high)} << 16;
}

void copy_async(void* to, const void* from, bool zeros);

inline void wait_for_copies() {
  complete_copies();
}

void load_matrices(uint32_t (&to)[4], const uint16_t* row);
void load_matrices_transposed(uint32_t (&to)[4], const uint16_t* row);

template <DType kType>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

// Runs each launch to its end before it returns.
class Queue {
 public:
  explicit Queue(const Options& options) : options_(options) {}

  int64_t grid_limit() const { return options_.grid_limit; }

  template <class Kernel, int kBlockThreads, class Arguments>
  void start(int64_t first_block, int64_t blocks, const Arguments& arguments) {
    run_grid(blocks, kBlockThreads, Kernel::kSharedBytes,
             [&](int64_t block) { Kernel::run(arguments, first_block + block); });
  }

  // Throws Unsupported if this work, and what is `expected` after it, pass the limit.
  void spend(int64_t work, double expected = 0);

 private:
  void run_grid(int64_t blocks, int threads, int shared_bytes,
                const std::function<void(int64_t block)>& kernel);

  Options options_;
  int64_t spent_ = 0;
  size_t blocks_run_ = 0;
};

}  // namespace attncheck::cuda::host
