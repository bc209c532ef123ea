#include "core/tensor.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <numeric>

#include "core/testing.h"

namespace attncheck {
namespace {

// Between each pair of neighbouring values: both ends, the tie, and the doubles next to the tie,
// which a detour through f32 would round to the tie first.
void expect_correct_rounding(uint16_t (*encode)(double), float (*decode)(uint16_t), int infinity) {
  for (int bits = 0; bits < infinity; ++bits) {
    const double low = decode(bits);
    const double step = bits + 1 < infinity ? decode(bits + 1) - low : low - decode(bits - 1);
    const double tie = low + step / 2;
    ASSERT_EQ(encode(low), bits);
    ASSERT_EQ(encode(-low), bits | 0x8000);
    ASSERT_EQ(encode(std::nextafter(tie, 0.0)), bits);
    ASSERT_EQ(encode(tie), bits + bits % 2);
    ASSERT_EQ(encode(std::nextafter(tie, INFINITY)), bits + 1);
  }
  EXPECT_EQ(encode(1e300), infinity);
  EXPECT_EQ(decode(encode(-INFINITY)), -INFINITY);
  EXPECT_TRUE(std::isnan(decode(encode(NAN))));
}

TEST(Conversion, RoundsEveryF16ToNearestEven) {
  EXPECT_EQ(from_f16_bits(0x0001), 0x1p-24F);
  EXPECT_EQ(from_f16_bits(0x7bff), 65504);
  expect_correct_rounding(to_f16_bits, from_f16_bits, 0x7c00);
}

TEST(Conversion, RoundsEveryBf16ToNearestEven) {
  EXPECT_EQ(from_bf16_bits(0x3f81), 1 + 0x1p-7F);
  expect_correct_rounding(to_bf16_bits, from_bf16_bits, 0x7f80);
}

TEST(Conversion, UlpFollowsTheBinadeDownToSubnormals) {
  EXPECT_EQ(ulp_of(DType::bf16, -3), 0x1p-6);
  EXPECT_EQ(ulp_of(DType::f16, 0), 0x1p-24);
  EXPECT_EQ(ulp_of(DType::f64, 1), 0x1p-52);
}

RC_GTEST_PROP(Tensor, ViewsReadAndWriteTheElementsThatTheyName, ()) {
  const auto shape = *rc::gen::container<Shape>(3, rc::gen::inRange<int64_t>(1, 6));
  const auto dtype = *rc::gen::element(DType::f64, DType::f32, DType::f16, DType::bf16);
  const auto begin = *rc::gen::inRange<int64_t>(0, shape[1]);
  const Tensor whole = testing::noise(dtype, shape, 1);
  const Tensor view = whole.slice(1, begin, shape[1]).swap_axes(0, 2);
  const std::vector<double> values = view.values();
  for (int64_t i = 0; i < view.size(); ++i) {
    const Shape index = unravel(i, view.shape());
    RC_ASSERT(values[i] == whole.at({index[2], index[1] + begin, index[0]}));
  }
  const Tensor other = testing::noise(dtype, view.shape(), 2);
  view.copy_from(other);
  RC_ASSERT(same_bits(view, other));
  RC_ASSERT(same_bits(concatenate({whole.slice(1, 0, begin), other.swap_axes(0, 2)}, 1), whole));
}

TEST(Tensor, RefusesSizesPastTheLimitsEvenWhenEmpty) {
  EXPECT_TRUE(testing::refused([] { Tensor::zeros(DType::f32, {1L << 40, 1L << 40}); }, "limit"));
  EXPECT_TRUE(testing::refused([] { element_count({0, 1L << 40}); }, "limit"));
  EXPECT_TRUE(testing::refused([] { element_count(Shape(17, 1)); }, "rank 17"));
}

TEST(Tensor, CopiesAndComparesViewsThatSpanSeveralPieces) {
  const Shape shape = {1, 3, 301, 257};
  std::vector<double> values(element_count(shape));
  std::iota(values.begin(), values.end(), 0);
  const Tensor source = Tensor::from_values(DType::f32, shape, values);
  const Tensor view = Tensor::zeros(DType::f32, {1, 257, 301, 3}).swap_axes(1, 3);
  view.copy_from(source);
  EXPECT_EQ(view.values(), values);
  EXPECT_TRUE(same_bits(view, source));

  view.slice(1, 2, 3).slice(2, 300, 301).slice(3, 256, 257).fill(-1);
  EXPECT_FALSE(same_bits(view, source));

  // Two views of one memory, of which the second is ahead.
  source.slice(2, 1, 301).copy_from(source.slice(2, 0, 300));
  EXPECT_EQ(source.at({0, 2, 300, 256}), values.back() - 257);
}

}  // namespace
}  // namespace attncheck
