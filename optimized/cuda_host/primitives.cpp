// The fragment layouts are those of the PTX ISA manual, under "Matrix Fragments for mma.m16n8k16
// with floating point type" and "Warp-level matrix load instruction: ldmatrix".
#include "optimized/cuda_host/primitives.h"

#include <fmt/core.h>

#include <cstring>
#include <vector>

#include "core/implementation.h"

namespace attncheck::cuda::host {
namespace {

constexpr int kRowBytes = 16;

void check_shared_row(const void* row) {
  check_alignment(row, kRowBytes);
  const auto offset = reinterpret_cast<intptr_t>(row) - reinterpret_cast<intptr_t>(running.shared);
  check_bounds("the block's shared", offset, kRowBytes, running.shared_bytes);
}

template <class Operands>
Operands& of_lane(void* const* operands, int lane) {
  return *static_cast<Operands*>(operands[lane]);
}

struct Shuffle {
  float value;
  int distance;
  float result;
};

void shuffle(void* const* operands) {
  for (int lane = 0; lane < kLanes; ++lane) {
    auto& own = of_lane<Shuffle>(operands, lane);
    own.result = of_lane<Shuffle>(operands, (lane ^ own.distance) % kLanes).value;
  }
}

struct MatrixLoad {
  uint32_t* to;
  const uint16_t* row;
};

template <bool kTransposed>
void load_four(void* const* operands) {
  uint16_t matrices[4][8][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    std::memcpy(matrices[lane / 8][lane % 8], of_lane<MatrixLoad>(operands, lane).row, kRowBytes);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane / 4;
    const int pair = lane % 4 * 2;
    uint32_t* to = of_lane<MatrixLoad>(operands, lane).to;
    for (int m = 0; m < 4; ++m) {
      const uint32_t low = kTransposed ? matrices[m][pair][group] : matrices[m][group][pair];
      const uint32_t high =
          kTransposed ? matrices[m][pair + 1][group] : matrices[m][group][pair + 1];
      to[m] = low | high << 16;
    }
  }
}

template <bool kTransposed>
void load_matrices_as(uint32_t (&to)[4], const uint16_t* row) {
  check_shared_row(row);
  MatrixLoad operands{to, row};
  meet_warp(load_four<kTransposed>, &operands);
}

template <DType kType>
const std::vector<float>& value_table() {
  static const std::vector<float> table = [] {
    std::vector<float> values(1 << 16);
    for (size_t bits = 0; bits < values.size(); ++bits) {
      values[bits] = widen<kType>(static_cast<uint16_t>(bits));
    }
    return values;
  }();
  return table;
}

struct Mma {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
};

// Sums round to nearest, where real tensor cores truncate.
template <DType kType>
void multiply_add(void* const* operands) {
  const float* value = value_table<kType>().data();
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Mma& own = of_lane<Mma>(operands, lane);
    const int group = lane / 4;
    const int pair = lane % 4 * 2;
    for (int i = 0; i < 4; ++i) {
      a[group + i % 2 * 8][pair + i / 2 * 8] = value[own.a[i] & 0xffff];
      a[group + i % 2 * 8][pair + i / 2 * 8 + 1] = value[own.a[i] >> 16];
    }
    for (int i = 0; i < 2; ++i) {
      b[pair + i * 8][group] = value[own.b[i] & 0xffff];
      b[pair + i * 8 + 1][group] = value[own.b[i] >> 16];
    }
  }
  float product[16][8] = {};
  for (int k = 0; k < 16; ++k) {
    for (int row = 0; row < 16; ++row) {
      for (int column = 0; column < 8; ++column) {
        product[row][column] += a[row][k] * b[k][column];
      }
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    float* c = of_lane<Mma>(operands, lane).c;
    for (int i = 0; i < 4; ++i) {
      c[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
  }
}

}  // namespace

float shuffle_xor(float value, int distance) {
  Shuffle operands{value, distance};
  meet_warp(shuffle, &operands);
  return operands.result;
}

void copy_async(void* to, const void* from, bool zeros) {
  check_shared_row(to);
  check_alignment(from, kRowBytes);
  defer_copy(to, zeros ? nullptr : from);
}

void load_matrices(uint32_t (&to)[4], const uint16_t* row) {
  load_matrices_as<false>(to, row);
}

void load_matrices_transposed(uint32_t (&to)[4], const uint16_t* row) {
  load_matrices_as<true>(to, row);
}

template <DType kType>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Mma operands{c, a, {b0, b1}};
  meet_warp(multiply_add<kType>, &operands);
}

template void mma<DType::f16>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);
template void mma<DType::bf16>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);

void Queue::spend(int64_t work, double expected) {
  spent_ += work;
  if (static_cast<double>(spent_) + expected > static_cast<double>(options_.work_limit)) {
    throw Unsupported("the case is too large for cuda-host, which imitates a GPU thread by thread");
  }
}

void Queue::run_grid(int64_t blocks, int threads, int shared_bytes,
                     const std::function<void(int64_t block)>& kernel) {
  if (blocks < 1 || blocks > options_.grid_limit) {
    throw KernelFault(
        fmt::format("a grid has 1 to {} blocks, not {}", options_.grid_limit, blocks));
  }
  const int64_t spent_before = spent_;
  for (int64_t block = 0; block < blocks; ++block) {
    const Schedule schedule =
        options_.schedule.value_or(kSchedules[blocks_run_++ % std::size(kSchedules)]);
    const int64_t work = run_block(
        {threads, shared_bytes, schedule}, [&] { kernel(block); }, options_.work_limit - spent_);
    // Going by the blocks so far, a grid that would pass the limit is given up at once.
    const double each = static_cast<double>(spent_ + work - spent_before) / (block + 1);
    spend(work, each * static_cast<double>(blocks - block - 1));
  }
}

}  // namespace attncheck::cuda::host
