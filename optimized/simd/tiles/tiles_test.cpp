#include "optimized/simd/tiles/tiles.h"

#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "optimized/simd/each_target.h"
#include "optimized/simd/key_rows.h"
#include "optimized/simd/rows.h"

namespace attncheck::simd {
namespace {

class Tiles : public EachTarget {};
INSTANTIATE_TEST_SUITE_P(Simd, Tiles, machine_targets(), name_of_target);

// Small integers, whose products and sums are exact.
Buffer integers(int64_t rows, int64_t columns, int64_t seed) {
  Buffer buffer(rows, columns, 0);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      buffer[row][column] = static_cast<float>((row * 31 + column * column + seed) % 17 - 8);
    }
  }
  return buffer;
}

double ulps_between(float got, double exact) {
  return std::abs(got - exact) / ulp_of(DType::f32, exact);
}

TEST_P(Tiles, MultipliesEveryBlockShape) {
  constexpr int64_t kDepth = 5;
  for (int64_t rows = 1; rows <= 13; ++rows) {
    for (int64_t columns = kLanes; columns <= 7 * kLanes; columns += kLanes) {
      const Buffer left = integers(kDepth, rows, 1);
      const Buffer right = integers(kDepth, columns, 2);
      const Buffer addend = integers(rows, columns, 3);
      const Buffer scales = integers(1, columns, 4);
      const Buffer out(rows, columns, NAN);
      multiply({rows, columns, kDepth, transposed(left), right, out, addend, scales.data()});
      for (int64_t i = 0; i < rows * columns; ++i) {
        float expected = addend.data()[i] * scales[0][i % columns];
        for (int64_t step = 0; step < kDepth; ++step) {
          expected += left[step][i / columns] * right[step][i % columns];
        }
        ASSERT_EQ(out.data()[i], expected) << rows << " by " << columns << " at " << i;
      }
    }
  }
}

TEST_P(Tiles, WidensEveryCodeOfE4m3) {
  std::array<uint8_t, 256> bytes;
  std::iota(bytes.begin(), bytes.end(), 0);
  const Tensor codes(DType::e4m3, {256}, {1}, reinterpret_cast<std::byte*>(bytes.data()), nullptr);
  const std::array<const std::byte*, 1> rows = {codes.data()};
  for (const int64_t channels : {256, 255}) {
    const Buffer values(1, 256, 7);
    widen_codes(DType::e4m3, rows, channels, 0.3F, values);
    for (int64_t i = 0; i < 256; ++i) {
      const float wanted = i < channels ? static_cast<float>(codes.at({i})) * 0.3F : 7;
      EXPECT_TRUE(std::isnan(wanted) ? std::isnan(values[0][i]) : values[0][i] == wanted) << i;
    }
  }
}

TEST_P(Tiles, WidensWholeAndPartialBlocksOfQ8) {
  const std::array scales = {0.75F, -0x1p-24F, 3.0F};
  std::array<int8_t, size_t{3} * 34> bytes;
  for (int64_t i = 0; i < 96; ++i) {
    const uint16_t scale = to_f16_bits(scales[i / 32]);
    std::memcpy(&bytes[i / 32 * 34], &scale, sizeof scale);
    bytes[i / 32 * 34 + 2 + i % 32] = static_cast<int8_t>(2 * i - 128);
  }
  const std::array rows = {reinterpret_cast<const std::byte*>(bytes.data())};
  for (const float descale : {1.0F, 0.3F}) {
    const Buffer values(1, 96, 7);
    widen_codes(DType::q8_0, rows, 77, descale, values);
    for (int i = 0; i < 96; ++i) {
      const float wanted = static_cast<float>(2 * i - 128) * scales[i / 32] * descale;
      EXPECT_EQ(values[0][i], i < 77 ? wanted : 7) << i;
    }
  }
}

TEST_P(Tiles, DotsAndTransposesRaggedShapes) {
  constexpr int64_t kRows = 35;
  constexpr int64_t kDepth = 21;
  const Buffer left = integers(3, kDepth, 1);
  const Buffer right = integers(kRows, kDepth, 2);
  const Buffer dots(3, kRows, NAN);
  const Buffer flipped(kDepth, kRows, NAN);
  RowAddresses<float> addresses;
  dot_rows(left, 3, list_rows(right, kRows, addresses), padded(kDepth), dots);
  transpose(right, kRows, kDepth, flipped);
  for (int64_t row = 0; row < kRows; ++row) {
    EXPECT_EQ(dots[2][row], std::inner_product(left[2], left[2] + kDepth, right[row], 0.0F));
    for (int64_t column = 0; column < kDepth; ++column) {
      ASSERT_EQ(flipped[column][row], right[row][column]);
    }
  }
  EXPECT_TRUE(std::isnan(flipped[0][kRows]));
}

TEST_P(Tiles, WeighsListedRowsInEveryBlockShape) {
  constexpr int64_t kTerms = 5;
  for (int64_t rows = 1; rows <= 8; ++rows) {
    for (const int64_t columns : {16, 48, 112}) {
      const Buffer weights = integers(kTerms, rows, 1);
      const Buffer stored = integers(kTerms, columns, 2);
      const float* const terms[kTerms] = {stored[3], stored[0], stored[4], stored[4], stored[1]};
      const Buffer out(rows, columns, NAN);
      weigh_rows({rows, columns, weights, terms, out});
      for (int64_t i = 0; i < rows * columns; ++i) {
        float expected = 0;
        for (int64_t term = 0; term < kTerms; ++term) {
          expected += weights[term][i / columns] * terms[term][i % columns];
        }
        ASSERT_EQ(out.data()[i], expected) << rows << " by " << columns << " at " << i;
      }
    }
  }
}

TEST_P(Tiles, ConvertsEvery16BitValueAndTieAsCoreDoes) {
  std::vector<uint16_t> bits(1 << 16);
  std::iota(bits.begin(), bits.end(), 0);
  for (const DType dtype : {DType::f16, DType::bf16}) {
    std::vector<float> values(bits.size());
    widen(dtype, reinterpret_cast<std::byte*>(bits.data()), std::ssize(bits), values.data());
    EXPECT_EQ(values[0x3c01], dtype == DType::f16 ? 1 + 0x1p-10F : 0x1p-7F + 0x1p-14F);
    for (size_t i = 0; i + 1 < bits.size(); ++i) {
      const float tie = values[i] + (values[i + 1] - values[i]) / 2;
      values.insert(values.end(), {tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
    }
    const Tensor rounded = Tensor::zeros(dtype, {std::ssize(values)});
    narrow(values.data(), std::ssize(values), dtype, rounded.data());
    const std::vector<double> got = rounded.values();
    for (size_t i = 0; i < values.size(); ++i) {
      const bool both_nan = std::isnan(values[i]) && std::isnan(got[i]);
      ASSERT_TRUE(both_nan || got[i] == round_to(dtype, values[i])) << values[i];
    }
  }
}

TEST_P(Tiles, ExpIsWithinTwoUlpsAndKeepsNaN) {
  constexpr int64_t kCount = 1 << 14;
  std::vector<float> x(kCount);
  std::vector<float> y(kCount);
  for (int64_t i = 0; i < kCount; ++i) {
    x[i] = -87.0F * static_cast<float>(i) / kCount;
  }
  map_features({}, x.data(), kCount, y.data());
  for (int64_t i = 0; i < kCount; ++i) {
    ASSERT_LE(ulps_between(y[i], std::exp(double{x[i]})), 2) << x[i];
  }
  x = {NAN, -INFINITY, -3e38F, -200, INFINITY, 0};
  x.resize(kLanes);
  map_features({}, x.data(), kLanes, y.data());
  EXPECT_TRUE(std::isnan(y[0]));
  EXPECT_EQ(std::vector(&y[1], &y[6]), (std::vector<float>{0, 0, 0, INFINITY, 1}));
}

TEST_P(Tiles, TanhIsWithinFourUlpsAndKeepsNaN) {
  std::vector<float> x = {NAN, -INFINITY};
  for (int step = -6000; step < 700; ++step) {
    x.push_back(std::exp2(static_cast<float>(step) / 100) * (step % 2 == 0 ? 1.0F : -1.0F));
  }
  x.resize(padded(std::ssize(x)), 1);
  std::vector<float> y = x;
  const std::vector<float> offsets(x.size());
  edit_scores({.hidden = 0, .offsets = offsets.data(), .lowest = 0, .highest = 0, .softcap = 1},
              {y.data()}, 1, std::ssize(y));
  EXPECT_TRUE(std::isnan(y[0]));
  for (size_t i = 1; i < x.size(); ++i) {
    ASSERT_LE(ulps_between(y[i], std::tanh(double{x[i]})), 4) << x[i];
  }
}

TEST_P(Tiles, OnlineSoftmaxKeepsANaNInAnyRow) {
  const Buffer scores = integers(kLanes, kLanes, 1);
  for (int64_t lane = 1; lane < kLanes; ++lane) {
    scores[lane][lane] = NAN;
  }
  const Buffer highest(1, kLanes, -INFINITY);
  const Buffer totals(2, kLanes, 0);
  exponentiate({1, highest[0], totals[0], totals[1]}, scores, kLanes, kLanes);
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    EXPECT_EQ(std::isnan(totals[0][lane]), lane > 0);
  }
}

}  // namespace
}  // namespace attncheck::simd
