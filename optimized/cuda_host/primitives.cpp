#include "optimized/cuda_host/primitives.h"

#include <fmt/core.h>

#include <algorithm>
#include <numbers>
#include <numeric>

#include "core/implementation.h"

namespace attncheck::cuda::host {
namespace {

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

// Steps of this size visit every block, and the first few are a fair sample of all.
int64_t scattering_stride(int64_t blocks) {
  auto stride = static_cast<int64_t>(static_cast<double>(blocks) / std::numbers::phi);
  while (std::gcd(stride, blocks) != 1) {
    ++stride;
  }
  return stride;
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
  const int64_t stride = scattering_stride(blocks);
  int64_t block = 0;
  int64_t total = 0;
  int64_t heaviest = 0;
  for (int64_t done = 1; done <= blocks; ++done) {
    block = (block + stride) % blocks;
    const Schedule schedule =
        options_.schedule.value_or(kSchedules[blocks_run_++ % std::size(kSchedules)]);
    const int64_t work = run_block(
        {threads, shared_bytes, schedule}, [&] { kernel(block); }, options_.work_limit - spent_);
    // Going by the blocks so far, a grid that would pass the limit is given up at once. One block
    // may have far more to do than the rest, so the heaviest is left out.
    total += work;
    heaviest = std::max(heaviest, work);
    const double each = static_cast<double>(total - heaviest) / std::max<double>(done - 1, 1);
    spend(work, each * static_cast<double>(blocks - done));
  }
}

}  // namespace attncheck::cuda::host
