// The primitives of optimized/cuda/kernels/ptx.cuh, on the shim.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/dtype.h"
#include "optimized/cuda_host/conversions.h"
#include "optimized/cuda_host/host.h"
#include "optimized/cuda_host/matrix_unit.h"
#include "optimized/cuda_host/shim.h"

#define ATTNCHECK_TARGET host
#define ATTNCHECK_DEVICE inline
#define ATTNCHECK_ANYWHERE inline
#define ATTNCHECK_UNROLL
#define ATTNCHECK_KEEP_LOOP

namespace attncheck::cuda::host {

inline constexpr bool kGainsFromConstants = false;

inline void count_work(int accesses) {
  running.work += accesses;
}

[[gnu::always_inline]] inline void check_bounds(const char* space, int64_t index, int64_t count,
                                                int64_t size) {
  ++running.work;
  if (index < 0 || index + count > size) [[unlikely]] {
    fault("{} memory is accessed out of bounds, at element {} of {}", space, index, size);
  }
}

[[gnu::always_inline]] inline void check_alignment(const void* pointer, int bytes) {
  if (reinterpret_cast<uintptr_t>(pointer) % bytes != 0) [[unlikely]] {
    fault("{} access of {} bytes is misaligned", "an", bytes);
  }
}

// What cp.async and ldmatrix move for a lane.
inline constexpr int kRowBytes = 16;

// Returns its offset.
inline int64_t check_shared_row(const void* row) {
  check_alignment(row, kRowBytes);
  const auto offset = reinterpret_cast<intptr_t>(row) - reinterpret_cast<intptr_t>(running.shared);
  check_bounds("the block's shared", offset, kRowBytes, running.shared_bytes);
  return offset;
}

// The mask shows the compiler its range, which makes each division a shift.
inline int thread_index() {
  return running.thread & (kMostThreads - 1);
}

inline int fresh_thread_index() {
  return thread_index();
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

// It hides the C library's, which is a call. Written so, the comparison needs no branch.
inline float fmaxf(float a, float b) {
  if (std::isnan(b)) [[unlikely]] {
    return a;
  }
  return a > b ? a : b;
}

void copy_async(void* to, const void* from, bool zeros);

inline void wait_for_copies() {
  complete_copies();
}

using FourSums [[gnu::vector_size(16)]] = float;

inline void add_to_sums(float* sums, FourSums terms) {
  FourSums total;
  std::memcpy(&total, sums, sizeof total);
  total += terms;
  std::memcpy(sums, &total, sizeof total);
}

[[gnu::always_inline]] inline void add_four_terms(float (&sums)[4], const float (&upper)[4],
                                                  const float (&lower)[4], const float (&even)[4],
                                                  const float (&odd)[4]) {
  for (int i = 0; i < 4; ++i) {
    add_to_sums(sums, FourSums{upper[i], upper[i], lower[i], lower[i]} *
                          FourSums{even[i], odd[i], even[i], odd[i]});
  }
}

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
