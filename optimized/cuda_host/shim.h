// Runs CUDA thread blocks on the CPU, one after another, with each thread as a fiber.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>

namespace attncheck::cuda::host {

// Between two barriers, the first two run every pair of warps in both orders, so one of them meets
// any race. The third keeps the warps in step, as a GPU tends to.
enum class Schedule {
  first_warp_first,  // each warp runs as far as it can go
  last_warp_first,   // the same, with warps and lanes from the other end
  in_turns,          // warps take turns at every warp-wide instruction
};

inline constexpr Schedule kSchedules[] = {Schedule::first_warp_first, Schedule::last_warp_first,
                                          Schedule::in_turns};

// What every GPU from sm_80 allows a block.
inline constexpr int kLanes = 32;
inline constexpr int kMostThreads = 1024;
inline constexpr int kMostSharedBytes = 99 * 1024;

// Fills memory that nothing has written. It reads as NaN in every floating type.
inline constexpr int kPoison = 0xff;

// A kernel did something that is undefined on a GPU.
class KernelFault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct BlockShape {
  int threads;
  int shared_bytes;
  Schedule schedule;
};

// Runs `body` once per thread. Returns the work done, counted in memory accesses and thread
// switches, and gives up once that is past `work_limit`. Threads that are cut short are not
// unwound.
int64_t run_block(const BlockShape& shape, const std::function<void()>& body,
                  int64_t work_limit = INT64_MAX);

// The rest is for primitives.h, inside `body`.

struct Running {
  int thread;
  std::byte* shared;
  int shared_bytes;
  int64_t work;
  int noted_steps;  // that the matrix unit has yet to do
};

// Not in the initial-exec model: with the CUDA runtime's share, the Python module would not load.
extern constinit thread_local Running running;

// Stops the block. `what` outlives it, and has a {} for each argument that it shows.
[[noreturn]] void fault(const char* what, const char* word = "", int64_t first = 0,
                        int64_t second = 0);

// Waits for the whole block. Returns whether any thread voted true.
bool meet_block(bool vote);

// Waits for the whole warp, which must bring the same instruction. That is then run once, on the
// 32 lanes' operands.
using WarpInstruction = void (*)(void* const* operands);
void meet_warp(WarpInstruction instruction, void* operands);

// A copy of 16 bytes, or zeros if `from` is null, that lands only when this thread waits for it.
void defer_copy(void* to, const void* from);
void complete_copies();

}  // namespace attncheck::cuda::host
