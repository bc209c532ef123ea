// The primitives on a real GPU. optimized/cuda_host/primitives.h mirrors this file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "core/dtype.h"
#include "optimized/cuda/checked.cuh"

#define ATTNCHECK_TARGET gpu
#define ATTNCHECK_DEVICE __device__ __forceinline__
#define ATTNCHECK_ANYWHERE __host__ __device__ __forceinline__
#define ATTNCHECK_UNROLL _Pragma("unroll")
#define ATTNCHECK_KEEP_LOOP _Pragma("unroll 1")

namespace attncheck::cuda::gpu {

// Only cuda-host checks these.
ATTNCHECK_DEVICE void check_bounds(const char*, int64_t, int64_t, int64_t) {}
ATTNCHECK_DEVICE void check_alignment(const void*, int) {}
// It also counts work that comes with no check.
ATTNCHECK_DEVICE void count_work(int) {}

// See with_size().
inline constexpr bool kGainsFromConstants = true;

ATTNCHECK_DEVICE int thread_index() {
  return static_cast<int>(threadIdx.x);
}

// The same, but opaque to the compiler, so that what is derived from it is worked out on the spot.
// Otherwise dozens of addresses are moved out of the main loop, and take the registers.
ATTNCHECK_DEVICE int fresh_thread_index() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  __builtin_assume(thread >= 0);
  return thread;
}

ATTNCHECK_DEVICE std::byte* shared_memory(int offset, int /*bytes*/) {
  extern __shared__ uint4 block_memory[];
  return reinterpret_cast<std::byte*>(block_memory) + offset;
}

ATTNCHECK_DEVICE void sync_block() {
  __syncthreads();
}

ATTNCHECK_DEVICE bool sync_block_any(bool vote) {
  return __syncthreads_or(vote) != 0;
}

ATTNCHECK_DEVICE float shuffle_xor(float value, int distance) {
  return __shfl_xor_sync(0xffffffffU, value, distance);
}

// Good to 2 ulp. Results below 2^-126 become 0.
ATTNCHECK_DEVICE float exp2_flushed(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

template <DType kType>
ATTNCHECK_DEVICE float widen(uint16_t bits) {
  if constexpr (kType == DType::f16) {
    return __half2float(__ushort_as_half(bits));
  } else {
    return __uint_as_float(uint32_t{bits} << 16);
  }
}

template <DType kType>
ATTNCHECK_DEVICE uint32_t pack(float low, float high) {
  uint32_t bits;
  if constexpr (kType == DType::f16) {
    const __half2 pair = __floats2half2_rn(low, high);
    memcpy(&bits, &pair, sizeof bits);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    memcpy(&bits, &pair, sizeof bits);
  }
  return bits;
}

ATTNCHECK_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes to shared memory, or to write zeros there.
ATTNCHECK_DEVICE void copy_async(void* to, const void* from, bool zeros) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(zeros ? 0 : 16)
               : "memory");
}

// For this thread's copies. Other threads need a barrier as well.
ATTNCHECK_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Two rows times two columns, over four terms in order. The sums are laid out like those of mma.
ATTNCHECK_DEVICE void add_four_terms(float (&sums)[4], const float (&upper)[4],
                                     const float (&lower)[4], const float (&even)[4],
                                     const float (&odd)[4]) {
  ATTNCHECK_UNROLL
  for (int i = 0; i < 4; ++i) {
    sums[0] += upper[i] * even[i];
    sums[1] += upper[i] * odd[i];
    sums[2] += lower[i] * even[i];
    sums[3] += lower[i] * odd[i];
  }
}

// 16×16 elements of a 16-bit type, as four 8×8 matrices with a register in each lane.
struct Operand {
  uint32_t at[4];
};

ATTNCHECK_DEVICE Operand held_operand(const uint32_t (&words)[4]) {
  return {{words[0], words[1], words[2], words[3]}};
}

// Lane 8m + r gives the address of row r of matrix m.
ATTNCHECK_DEVICE Operand shared_operand(const uint16_t* row) {
  Operand to;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]), "=r"(to.at[3])
               : "r"(shared_address(row))
               : "memory");
  return to;
}

ATTNCHECK_DEVICE Operand transposed_shared_operand(const uint16_t* row) {
  Operand to;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]), "=r"(to.at[3])
               : "r"(shared_address(row))
               : "memory");
  return to;
}

// c (16×8) += a (16×16) · b (16×8)
template <DType kType>
ATTNCHECK_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kType == DType::f16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// Adds left·right to two groups of eight columns.
template <DType kType>
ATTNCHECK_DEVICE void mma_pair(float (&low)[4], float (&high)[4], const Operand& left,
                               const Operand& right) {
  mma<kType>(low, left.at, right.at[0], right.at[1]);
  mma<kType>(high, left.at, right.at[2], right.at[3]);
}

// The whole warp calls this after a run of products, before it uses their sums or meets in any
// other way. No operand outlives it. cuda-host does the products only then.
ATTNCHECK_DEVICE void finish_products() {}

template <class Kernel, int kBlockThreads, class Arguments>
__global__ void __launch_bounds__(kBlockThreads, Kernel::kResidentBlocks)
    enter(const __grid_constant__ Arguments arguments, int64_t first_block) {
  Kernel::run(arguments, first_block + blockIdx.x);
}

struct Queue {
  cudaStream_t stream;

  int64_t grid_limit() const { return INT32_MAX; }

  template <class Kernel, int kBlockThreads, class Arguments>
  void start(int64_t first_block, int64_t blocks, const Arguments& arguments) const {
    const auto entry = enter<Kernel, kBlockThreads, Arguments>;
    ATTNCHECK_LAUNCHED(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            Kernel::kSharedBytes));
    entry<<<static_cast<unsigned>(blocks), kBlockThreads, Kernel::kSharedBytes, stream>>>(
        arguments, first_block);
    ATTNCHECK_LAUNCHED(cudaGetLastError());
  }
};

}  // namespace attncheck::cuda::gpu
