// The shim against kernels with planted mistakes.
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "optimized/cuda/kernels/memory.h"

namespace attncheck::cuda::host {
namespace {

constexpr BlockShape kOneWarp = {32, 1024, Schedule::first_warp_first};

std::string fault_of(const BlockShape& shape, const std::function<void()>& body) {
  try {
    run_block(shape, body);
  } catch (const KernelFault& fault) {
    return fault.what();
  }
  return "no fault";
}

TEST(Shim, ShufflesAndVotes) {
  for (const Schedule schedule : kSchedules) {
    std::vector<float> partners(64);
    std::vector<int> votes(64);
    run_block({64, 0, schedule}, [&] {
      const int thread = thread_index();
      partners[thread] = shuffle_xor(static_cast<float>(thread), 5);
      votes[thread] = sync_block_any(thread == 40) ? 1 : 0;
      votes[thread] += sync_block_any(false) ? 2 : 0;
    });
    for (int thread = 0; thread < 64; ++thread) {
      EXPECT_EQ(partners[thread], thread ^ 5);
      EXPECT_EQ(votes[thread], 1);
    }
  }
}

// How many schedules give a wrong answer. `body` returns whether its thread saw what it should.
int failing_schedules(const std::function<bool()>& body) {
  int failing = 0;
  for (const Schedule schedule : kSchedules) {
    bool right = true;
    run_block({64, 1024, schedule}, [&] { right = body() && right; });
    failing += right ? 0 : 1;
  }
  return failing;
}

// One warp writes, the other reads, and the first writes again.
bool hand_over(int writer, bool barrier_before_read, bool barrier_after_read) {
  float* cell = Shared<float, 32>(0).at(lane_index());
  if (warp_index() == writer) {
    *cell = 1;
  }
  if (barrier_before_read) {
    sync_block();
  }
  const bool right = shuffle_xor(*cell, 1) == 1;
  if (barrier_after_read) {
    sync_block();
  }
  if (warp_index() == writer) {
    *cell = 2;
  }
  return right;
}

TEST(Shim, CatchesARemovedBarrier) {
  for (const int writer : {0, 1}) {
    EXPECT_EQ(failing_schedules([&] { return hand_over(writer, true, true); }), 0);
    EXPECT_GT(failing_schedules([&] { return hand_over(writer, false, true); }), 0);
    EXPECT_GT(failing_schedules([&] { return hand_over(writer, true, false); }), 0);
  }
}

alignas(16) constexpr float kSource[8] = {1, 2, 3, 4, 5, 6, 7, 8};

bool copy_and_read(bool waits) {
  float* cells = Shared<float, 64, 4>(0).at(thread_index(), 0, 4);
  // Even the right value from an earlier round must not hide the mistake.
  cells[3] = 4;
  copy_async(cells, kSource, false);
  if (waits) {
    wait_for_copies();
  }
  sync_block();
  const bool right = cells[3] == 4;
  wait_for_copies();
  return right;
}

TEST(Shim, CatchesAMissingWait) {
  EXPECT_EQ(failing_schedules([] { return copy_and_read(true); }), 0);
  EXPECT_EQ(failing_schedules([] { return copy_and_read(false); }), 3);
  EXPECT_EQ(fault_of(kOneWarp, [] { copy_async(shared_memory(0, 16), kSource, false); }),
            "thread 0: it ended without waiting for its asynchronous copies");
}

TEST(Shim, UnwrittenSharedMemoryIsNaN) {
  run_block(kOneWarp, [] { *Shared<float, 32>(0).at(thread_index()) = 1; });
  EXPECT_EQ(failing_schedules([] { return std::isnan(*Shared<float, 32>(0).at(7)); }), 0);
}

TEST(Shim, CatchesAccessesOutOfBounds) {
  EXPECT_EQ(fault_of(kOneWarp, [] { *Shared<float, 31>(0).at(thread_index()) = 0; }),
            "thread 31: shared memory is accessed out of bounds, at element 31 of 31");
  EXPECT_EQ(fault_of(kOneWarp, [] { *Shared<float, 32>(0).at(thread_index() - 1) = 0; }),
            "thread 0: shared memory is accessed out of bounds, at element -1 of 32");
  EXPECT_EQ(
      fault_of(kOneWarp, [] { *Shared<float, 32>(1000).at(0) = 0; }),
      "thread 0: the block's shared memory is accessed out of bounds, at element 1000 of 1024");
  std::vector<float> values(20);
  const Array array{reinterpret_cast<std::byte*>(values.data()), 20, DType::f32};
  EXPECT_EQ(fault_of(kOneWarp, [&] { store(array, thread_index(), 1); }),
            "thread 20: global memory is accessed out of bounds, at element 20 of 20");
}

TEST(Shim, CatchesMisalignment) {
  const std::string message = "thread 0: an access of 16 bytes is misaligned";
  EXPECT_EQ(fault_of(kOneWarp, [] { copy_async(shared_memory(0, 16), kSource + 1, false); }),
            message);
  EXPECT_EQ(fault_of(kOneWarp, [] { view_as<Floats>(shared_memory(8, 16)) = {}; }), message);
  const auto load_odd_rows = [] { shared_operand(Shared<uint16_t, 64>(0).at(4)); };
  EXPECT_EQ(fault_of(kOneWarp, load_odd_rows), message);
}

TEST(Shim, CatchesDivergence) {
  const auto half_at_barrier = [] {
    if (thread_index() < 16) {
      sync_block();
    }
  };
  EXPECT_NE(fault_of(kOneWarp, half_at_barrier).find("others never reach"), std::string::npos);
  const auto two_instructions = [] {
    if (thread_index() < 16) {
      shared_operand(Shared<uint16_t, 64>(0).at(0));
      finish_products();
    } else {
      shuffle_xor(0, 1);
    }
  };
  EXPECT_NE(fault_of(kOneWarp, two_instructions).find("different"), std::string::npos);
}

TEST(Shim, CatchesLanesThatDifferWithinARunOfProducts) {
  const auto fault_if_lane_7 = [](bool skips, bool swaps) {
    return fault_of(kOneWarp, [=] {
      const Operand a = held_operand({});
      const Operand b = held_operand({});
      const bool is_odd_one = thread_index() == 7;
      float sums[2][4] = {};
      if (!(is_odd_one && skips)) {
        mma_pair<DType::f16>(sums[0], sums[1], a, is_odd_one && swaps ? a : b);
      }
      finish_products();
    });
  };
  EXPECT_EQ(fault_if_lane_7(false, false), "no fault");
  EXPECT_NE(fault_if_lane_7(true, false).find("different"), std::string::npos);
  EXPECT_NE(fault_if_lane_7(false, true).find("different"), std::string::npos);
}

TEST(Shim, CatchesAMisplacedFinish) {
  EXPECT_EQ(fault_of(kOneWarp, [] { held_operand({}); }),
            "thread 0: it waited or ended before finish_products()");
  const auto keep_operand = [] {
    const Operand kept = held_operand({});
    finish_products();
    float sums[2][4] = {};
    mma_pair<DType::f16>(sums[0], sums[1], kept, kept);
  };
  EXPECT_EQ(fault_of(kOneWarp, keep_operand),
            "thread 0: an operand is used after finish_products()");
  const auto never_finish = [] {
    for (int step = 0; step < 1000; ++step) {
      held_operand({});
    }
  };
  EXPECT_NE(fault_of(kOneWarp, never_finish).find("too many"), std::string::npos);
}

struct Idle {
  static constexpr int kSharedBytes = 0;
  static void run(int /*arguments*/, int64_t /*block*/) {}
};

struct Laden {
  static constexpr int kSharedBytes = 0;
  static void run(int heavy_blocks, int64_t block) {
    count_work(block < heavy_blocks ? 1'000'000 : 0);
  }
};

TEST(Shim, DeclinesAGridByItsWorkAndNotByItsFirstBlocks) {
  const Options options{.work_limit = 5'000'000};
  EXPECT_NO_THROW((Queue(options).start<Laden, 1>(0, 500, 4)));
  EXPECT_THROW((Queue(options).start<Laden, 1>(0, 500, 6)), Unsupported);
}

TEST(Shim, EnforcesLaunchLimits) {
  EXPECT_EQ(fault_of({1024, kMostSharedBytes}, sync_block), "no fault");
  EXPECT_EQ(fault_of({1025, 0}, sync_block), "a block has 1 to 1024 threads, not 1025");
  EXPECT_EQ(fault_of({32, kMostSharedBytes + 1}, sync_block),
            "a block has up to 101376 bytes of shared memory, not 101377");
  Queue queue({});
  EXPECT_THROW((queue.start<Idle, 32>(0, 0, 0)), KernelFault);
  EXPECT_THROW((queue.start<Idle, 32>(0, int64_t{1} << 31, 0)), KernelFault);
}

}  // namespace
}  // namespace attncheck::cuda::host
