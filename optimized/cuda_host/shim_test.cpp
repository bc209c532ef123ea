// The shim against the PTX manual's tables, and against kernels with planted mistakes.
#include <gtest/gtest.h>

#include <array>
#include <numeric>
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

struct Place {
  int row;
  int column;
};

// "Matrix Fragments for mma.m16n8k16 with floating point type", element by element.
Place place_of_a(int lane, int i) {
  const int row = (i < 2 || (i >= 4 && i < 6)) ? lane >> 2 : (lane >> 2) + 8;
  return {row, (lane % 4) * 2 + (i & 1) + (i >= 4 ? 8 : 0)};
}

Place place_of_b(int lane, int i) {
  return {(lane % 4) * 2 + (i & 1) + (i >= 2 ? 8 : 0), lane >> 2};
}

Place place_of_c(int lane, int i) {
  return {(lane >> 2) + (i >= 2 ? 8 : 0), (lane % 4) * 2 + (i & 1)};
}

// Small integers with no symmetry, so every product is exact and every swap shows.
float a_at(Place p) {
  return static_cast<float>((p.row * 37 + p.column * p.column * 5 + p.row * p.column) % 61 - 30);
}

float b_at(Place p) {
  return static_cast<float>((p.row * p.row * 11 + p.column * 23 + p.row * p.column) % 53 - 26);
}

float c_at(Place p) {
  return static_cast<float>(p.row * 8 + p.column);
}

template <DType kType>
void expect_mma_follows_the_manual() {
  float results[32][4];
  run_block(kOneWarp, [&] {
    const int lane = thread_index();
    uint32_t a[4];
    uint32_t b[2];
    for (int i = 0; i < 4; ++i) {
      a[i] = pack<kType>(a_at(place_of_a(lane, 2 * i)), a_at(place_of_a(lane, 2 * i + 1)));
      results[lane][i] = c_at(place_of_c(lane, i));
    }
    for (int i = 0; i < 2; ++i) {
      b[i] = pack<kType>(b_at(place_of_b(lane, 2 * i)), b_at(place_of_b(lane, 2 * i + 1)));
    }
    mma<kType>(results[lane], a, b[0], b[1]);
  });
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const Place place = place_of_c(lane, i);
      float expected = c_at(place);
      for (int k = 0; k < 16; ++k) {
        expected += a_at({place.row, k}) * b_at({k, place.column});
      }
      EXPECT_EQ(results[lane][i], expected) << "lane " << lane << ", c" << i;
    }
  }
}

TEST(Shim, MmaFollowsTheManual) {
  expect_mma_follows_the_manual<DType::f16>();
  expect_mma_follows_the_manual<DType::bf16>();
}

TEST(Shim, PackPutsTheFirstElementInTheLowHalf) {
  EXPECT_EQ(pack<DType::f16>(1, -2), 0xc0003c00U);
  EXPECT_EQ(pack<DType::bf16>(1, -2), 0xc0003f80U);
}

// Element (r, c) of matrix m holds the hexadecimal digits m, r, c. The rows are stored backwards,
// so that only the lanes' addresses can put them in order.
std::vector<std::array<uint32_t, 4>> loaded_by(decltype(&load_matrices) instruction) {
  std::vector<std::array<uint32_t, 4>> lanes(32);
  run_block(kOneWarp, [&] {
    const int lane = thread_index();
    uint16_t* row = Shared<uint16_t, 32, 8>(0).at(31 - lane, 0, 8);
    std::iota(row, row + 8, lane / 8 * 0x100 + lane % 8 * 0x10);
    sync_block();
    uint32_t registers[4];
    instruction(registers, row);
    lanes[lane] = std::to_array(registers);
  });
  return lanes;
}

// The manual's figure: row 0 is spread over lanes 0 to 3, row 1 over lanes 4 to 7, and so on.
TEST(Shim, LdmatrixFollowsTheManual) {
  using Registers = std::array<uint32_t, 4>;
  const auto plain = loaded_by(load_matrices);
  EXPECT_EQ(plain[0], (Registers{0x001'0000, 0x101'0100, 0x201'0200, 0x301'0300}));
  EXPECT_EQ(plain[3], (Registers{0x007'0006, 0x107'0106, 0x207'0206, 0x307'0306}));
  EXPECT_EQ(plain[4], (Registers{0x011'0010, 0x111'0110, 0x211'0210, 0x311'0310}));
  EXPECT_EQ(plain[30], (Registers{0x075'0074, 0x175'0174, 0x275'0274, 0x375'0374}));

  const auto transposed = loaded_by(load_matrices_transposed);
  EXPECT_EQ(transposed[0], (Registers{0x010'0000, 0x110'0100, 0x210'0200, 0x310'0300}));
  EXPECT_EQ(transposed[3], (Registers{0x070'0060, 0x170'0160, 0x270'0260, 0x370'0360}));
  EXPECT_EQ(transposed[4], (Registers{0x011'0001, 0x111'0101, 0x211'0201, 0x311'0301}));
  EXPECT_EQ(transposed[30], (Registers{0x057'0047, 0x157'0147, 0x257'0247, 0x357'0347}));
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
  const auto load_odd_rows = [] {
    uint32_t registers[4];
    load_matrices(registers, Shared<uint16_t, 64>(0).at(4));
  };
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
    uint32_t registers[4];
    if (thread_index() < 16) {
      load_matrices(registers, Shared<uint16_t, 64>(0).at(0));
    } else {
      shuffle_xor(0, 1);
    }
  };
  EXPECT_NE(fault_of(kOneWarp, two_instructions).find("different"), std::string::npos);
}

struct Idle {
  static constexpr int kSharedBytes = 0;
  static void run(int /*arguments*/, int64_t /*block*/) {}
};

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
