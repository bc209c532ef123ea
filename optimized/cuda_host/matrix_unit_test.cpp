// ldmatrix, mma and the conversions, against the tables of the PTX manual and the core's roundings.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <vector>

#include "optimized/cuda/kernels/memory.h"

namespace attncheck::cuda::host {
namespace {

constexpr BlockShape kLoneWarp = {32, 8192, Schedule::first_warp_first};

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
  return static_cast<float>(p.row * 16 + p.column);
}

// A pair of instructions takes two matrices B, side by side.
Place beside(Place place, int pair_member) {
  return {place.row, place.column + 8 * pair_member};
}

template <DType kType>
Operand left_from(float (*element)(Place)) {
  uint32_t words[4];
  for (int i = 0; i < 4; ++i) {
    words[i] = pack<kType>(element(place_of_a(thread_index(), 2 * i)),
                           element(place_of_a(thread_index(), 2 * i + 1)));
  }
  return held_operand(words);
}

template <DType kType>
Operand right_from(float (*element)(Place)) {
  uint32_t words[4];
  for (int i = 0; i < 4; ++i) {
    words[i] = pack<kType>(element(beside(place_of_b(thread_index(), i % 2 * 2), i / 2)),
                           element(beside(place_of_b(thread_index(), i % 2 * 2 + 1), i / 2)));
  }
  return held_operand(words);
}

template <DType kType>
void expect_mma_follows_the_manual() {
  float results[32][2][4];
  const int64_t before = matrix_counts().mma;
  run_block(kLoneWarp, [&] {
    float(&own)[2][4] = results[thread_index()];
    for (int i = 0; i < 8; ++i) {
      own[i / 4][i % 4] = c_at(beside(place_of_c(thread_index(), i % 4), i / 4));
    }
    mma_pair<kType>(own[0], own[1], left_from<kType>(a_at), right_from<kType>(b_at));
    finish_products();
  });
  EXPECT_EQ(matrix_counts().mma - before, 2);
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const Place place = beside(place_of_c(lane, i % 4), i / 4);
      float expected = c_at(place);
      for (int k = 0; k < 16; ++k) {
        expected += a_at({place.row, k}) * b_at({k, place.column});
      }
      EXPECT_EQ(results[lane][i / 4][i % 4], expected) << "lane " << lane << ", c" << i;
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

float identity_at(Place p) {
  return p.row == p.column ? 1 : 0;
}

// Element (r, c) of matrix m is the number with the hexadecimal digits m, r, c. The rows are stored
// backwards, so that only the lanes' addresses can put them in order. Sums are laid out like a left
// operand, so a product with the identity shows the registers.
std::vector<std::array<uint32_t, 4>> loaded_by(decltype(&shared_operand) instruction) {
  std::vector<std::array<uint32_t, 4>> lanes(32);
  run_block(kLoneWarp, [&] {
    const int lane = thread_index();
    uint16_t* row = Shared<uint16_t, 32, 8>(0).at(31 - lane, 0, 8);
    for (int column = 0; column < 8; ++column) {
      row[column] = to_f16_bits(lane / 8 << 8 | lane % 8 << 4 | column);
    }
    sync_block();
    float sums[2][4] = {};
    mma_pair<DType::f16>(sums[0], sums[1], instruction(row), right_from<DType::f16>(identity_at));
    finish_products();
    for (int i = 0; i < 8; ++i) {
      lanes[lane][i / 2] |= static_cast<uint32_t>(sums[i / 4][i % 4]) << (i % 2 * 16);
    }
  });
  return lanes;
}

// The manual's figure: row 0 is spread over lanes 0 to 3, row 1 over lanes 4 to 7, and so on.
TEST(Shim, LdmatrixFollowsTheManual) {
  using Registers = std::array<uint32_t, 4>;
  const auto plain = loaded_by(shared_operand);
  EXPECT_EQ(plain[0], (Registers{0x001'0000, 0x101'0100, 0x201'0200, 0x301'0300}));
  EXPECT_EQ(plain[3], (Registers{0x007'0006, 0x107'0106, 0x207'0206, 0x307'0306}));
  EXPECT_EQ(plain[4], (Registers{0x011'0010, 0x111'0110, 0x211'0210, 0x311'0310}));
  EXPECT_EQ(plain[30], (Registers{0x075'0074, 0x175'0174, 0x275'0274, 0x375'0374}));

  const auto transposed = loaded_by(transposed_shared_operand);
  EXPECT_EQ(transposed[0], (Registers{0x010'0000, 0x110'0100, 0x210'0200, 0x310'0300}));
  EXPECT_EQ(transposed[3], (Registers{0x070'0060, 0x170'0160, 0x270'0260, 0x370'0360}));
  EXPECT_EQ(transposed[4], (Registers{0x011'0001, 0x111'0101, 0x211'0201, 0x311'0301}));
  EXPECT_EQ(transposed[30], (Registers{0x057'0047, 0x157'0147, 0x257'0247, 0x357'0347}));
}

template <int kPitch>
int64_t conflicts_at_pitch() {
  const int64_t before = matrix_counts().bank_conflicts;
  run_block(kLoneWarp, [] {
    shared_operand(Shared<uint16_t, 32, kPitch>(0).at(thread_index()));
    finish_products();
  });
  return matrix_counts().bank_conflicts - before;
}

TEST(Shim, CountsBankConflicts) {
  EXPECT_EQ(conflicts_at_pitch<72>(), 0);
  EXPECT_EQ(conflicts_at_pitch<64>(), 4);
  EXPECT_EQ(conflicts_at_pitch<80>(), 4);
}

// Every 16-bit number, the midpoint after it, and the f32 on either side of that.
template <DType kType>
void expect_conversions_agree(float (*widened)(uint16_t), uint16_t (*rounded)(double)) {
  int wrong = 0;
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    const float value = widened(bits);
    if (std::isnan(value)) {
      wrong += std::isnan(widen<kType>(bits)) && narrow<kType>(value) == 0x7fff ? 0 : 1;
      continue;
    }
    const auto exact = std::bit_cast<uint32_t>(value);
    wrong += std::bit_cast<uint32_t>(widen<kType>(bits)) == exact ? 0 : 1;
    const float step = std::isinf(value) ? 0 : static_cast<float>(ulp_of(kType, value));
    const float middle = value + std::copysign(step / 2, value);
    for (const float x : {value, middle, std::nextafter(middle, 0.0F),
                          std::nextafter(middle, 2 * middle), value * 3}) {
      wrong += narrow<kType>(x) == rounded(x) ? 0 : 1;
    }
  }
  EXPECT_EQ(wrong, 0);
}

TEST(Shim, ConversionsAgreeWithThoseOfTheCore) {
  expect_conversions_agree<DType::f16>(from_f16_bits, to_f16_bits);
  expect_conversions_agree<DType::bf16>(from_bf16_bits, to_bf16_bits);
}

}  // namespace
}  // namespace attncheck::cuda::host
