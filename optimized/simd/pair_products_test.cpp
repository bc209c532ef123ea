// The path for bf16 pairs: on the instruction where the CPU has it, and on its emulation elsewhere.
#include <hwy/targets.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <random>

#include "core/testing.h"
#include "judge/judge.h"
#include "optimized/builtins.h"
#include "optimized/simd/each_target.h"
#include "optimized/simd/rows.h"
#include "optimized/simd/tiles/pairs.h"
#include "properties/gate/gate.h"

namespace attncheck::simd {
namespace {

class Pairs : public EachTarget {
 protected:
  void SetUp() override {
    EachTarget::SetUp();
    emulate_pair_products(true);
    if (!has_pair_products()) {
      GTEST_SKIP() << "this CPU has AVX-512 without vdpbf16ps";
    }
  }

  void TearDown() override {
    emulate_pair_products(false);
    EachTarget::TearDown();
  }
};
INSTANTIATE_TEST_SUITE_P(Simd, Pairs, machine_targets(), name_of_target);

uint32_t pair_of(double low, double high) {
  return to_bf16_bits(low) | uint32_t{to_bf16_bits(high)} << 16;
}

ImplementationPtr simd_kernels() {
  return *std::ranges::find(builtin_implementations(), "simd", &Implementation::name);
}

TensorMap outputs_of_simd(const Problem& problem) {
  TensorMap outputs = problem.allocate_outputs();
  EXPECT_EQ(simd_kernels()->run(problem, outputs).status, RunResult::Status::done);
  return outputs;
}

void expect_strict_pass(const Problem& problem, const TensorMap& outputs) {
  Expectation expectation(problem, /*digits50_work=*/0);
  const Judgement judgement = judge(expectation, outputs, Contract::strict(),
                                    {.grading = Grading::random_inputs, .find_tightest = false});
  EXPECT_EQ(judgement.outcome, Outcome::pass) << judgement.reason;
}

Tensor scaled(const Tensor& tensor, double factor) {
  std::vector<double> values = tensor.values();
  for (double& value : values) {
    value *= factor;
  }
  return Tensor::from_values(tensor.dtype(), tensor.shape(), values);
}

// Odd in every size, and longer than a tile.
Case odd_case() {
  return {"softmax",
          Params::parse(R"({"causal": true, "align": "bottom_right"})"),
          {{"q", testing::noise(DType::bf16, {1, 2, 67, 33}, 1)},
           {"k", testing::noise(DType::bf16, {1, 1, 131, 33}, 2)},
           {"v", testing::noise(DType::bf16, {1, 1, 131, 19}, 3)}}};
}

// Scaling the keys down and the queries up alike keeps the scores.
Case rebalanced(Case given, double factor) {
  given.inputs["q"] = scaled(given.inputs.at("q"), factor);
  given.inputs["k"] = scaled(given.inputs.at("k"), 1 / factor);
  return given;
}

TEST(PairEmulation, AddsTheHighHalvesFirstAndRoundsEachSumToEven) {
  const uint32_t ones = pair_of(1, 1);
  EXPECT_EQ(emulated_pair_product(pair_of(2, 3), pair_of(5, 7), 1), 32);
  EXPECT_EQ(emulated_pair_product(pair_of(1, -0x1p25), ones, 0x1p25F), 1);
  EXPECT_EQ(emulated_pair_product(pair_of(-0x1p25, 1), ones, 0x1p25F), 0);
  EXPECT_EQ(emulated_pair_product(ones, ones, 0x1p24F), 0x1p24F);
  EXPECT_EQ(emulated_pair_product(pair_of(0, 1), ones, 0x1p24F + 2), 0x1p24F + 4);
}

TEST(PairEmulation, FlushesOperandsAndResultsButNotProducts) {
  EXPECT_EQ(emulated_pair_product(pair_of(0x1p-127, 0), pair_of(0x1p100, 0), 0), 0);
  EXPECT_EQ(emulated_pair_product(pair_of(0, FLT_MIN), pair_of(0, 1), FLT_MIN / 2), FLT_MIN);
  EXPECT_EQ(emulated_pair_product(pair_of(FLT_MIN, 0), pair_of(-0.5, 0), FLT_MIN), 0);
  EXPECT_EQ(emulated_pair_product(pair_of(FLT_MIN, 0), pair_of(0.5, 0), FLT_MIN), 1.5F * FLT_MIN);
  EXPECT_EQ(emulated_pair_product(pair_of(0x1p64, 0), pair_of(0x1p64, 0), -0x1p127F), 0x1p127F);
  EXPECT_TRUE(std::isnan(emulated_pair_product(pair_of(0x1p-127, 0), pair_of(INFINITY, 0), 0)));
}

// With the instruction, this checks the emulation too.
TEST_P(Pairs, MultiplyAsTheEmulationDoes) {
  constexpr int64_t kRows = 13;
  constexpr int64_t kColumns = 7 * kLanes;
  constexpr int64_t kDepth = 3;
  std::mt19937 random(1);
  // Sums that round, that underflow, that overflow, and subnormal operands.
  for (const auto& [left_size, right_size] :
       {std::pair(1.0, 1.0), {0x1p-63, 0x1p-63}, {0x1p64, 0x1p63}, {0x1p-126, 0x1p100}}) {
    const auto draw = [&](int64_t rows, int64_t columns, double size) {
      std::cauchy_distribution<double> spread(0, size);
      Buffer pairs(rows, columns, 0);
      std::generate_n(pairs.data(), rows * pairs.stride(), [&] {
        const double low = spread(random);
        return std::bit_cast<float>(pair_of(low, spread(random)));
      });
      return pairs;
    };
    const Buffer left = draw(kRows, kDepth, left_size);
    const Buffer right = draw(kDepth, kColumns, right_size);
    const Buffer out(kRows, kColumns, 7);
    multiply_pairs({kRows, kColumns, kDepth, as_is(left), right, out});
    for (int64_t i = 0; i < kRows * kColumns; ++i) {
      float expected = 0;
      for (int64_t step = 0; step < kDepth; ++step) {
        expected =
            emulated_pair_product(std::bit_cast<uint32_t>(left[i / kColumns][step]),
                                  std::bit_cast<uint32_t>(right[step][i % kColumns]), expected);
      }
      const float got = out.data()[i];
      ASSERT_TRUE(got == expected || (std::isnan(got) && std::isnan(expected)))
          << got << " for " << expected << " at " << i << " of size " << left_size;
    }
  }
}

TEST_P(Pairs, RoundRowsToNearestEvenAndEndAnOddNumberWithZero) {
  const Buffer rows(4, kLanes, NAN);
  const std::vector<float> given = {1 + 0x1p-8F, 1 + 0x3p-8F, -1 - 0x1.01p-8F, FLT_MAX, 0x1p-130F};
  for (int64_t row = 0; row < 3; ++row) {
    std::ranges::rotate_copy(given, given.begin() + row, rows[row]);
  }
  const Buffer pairs(2, kLanes, 7);
  pair_rows(rows, 3, kLanes, pairs);
  for (int64_t column = 0; column <= std::ssize(given); ++column) {
    EXPECT_EQ(std::bit_cast<uint32_t>(pairs[0][column]), pair_of(rows[0][column], rows[1][column]));
    EXPECT_EQ(std::bit_cast<uint32_t>(pairs[1][column]), pair_of(rows[2][column], 0));
  }
}

TEST_P(Pairs, ServeSoftmaxWithinTheStrictContract) {
  const Problem problem = validate(odd_case());
  expect_strict_pass(problem, outputs_of_simd(problem));
  // Inputs in f32 never go in pairs, so their weights are not rounded.
  const Tensor unrounded = outputs_of_simd(with_types(problem, {DType::f32})).at("out");
  EXPECT_FALSE(same_bits(outputs_of_simd(problem).at("out"), unrounded.cast(DType::bf16)));
}

// A budget excuses their flush, so the judge gets the same scores from normal numbers.
TEST_P(Pairs, CountSubnormalKeys) {
  const Case subnormal = rebalanced(odd_case(), 0x1p126);
  const Case normal = rebalanced(subnormal, 0x1p-126);
  expect_strict_pass(validate(normal), outputs_of_simd(validate(subnormal)));
}

TEST_P(Pairs, CountSubnormalProductsUnderAHugeScale) {
  Case given = odd_case();
  given.inputs["q"] = scaled(given.inputs.at("q"), 0x1p-63);
  given.inputs["k"] = scaled(given.inputs.at("k"), 0x1p-63);
  given.params = given.params.with_real("scale", 0x1p123);
  const Problem problem = validate(given);
  expect_strict_pass(problem, outputs_of_simd(problem));
}

TEST(PairsInTheGate, PassWithEveryPromise) {
  emulate_pair_products(true);
  if (!has_pair_products()) {
    hwy::DisableTargets(HWY_AVX3);
  }
  const GateOptions options = {.variants = {"softmax"},
                               .dtypes = {DType::bf16},
                               .dims = DimRules::parse({"Lq=9..80", "Lk=1..140", "D=1..40"}),
                               .cases = 40};
  const bool used_pairs = has_pair_products();
  const GateSummary summary = run_gate({{simd_kernels(), Contract::strict()}}, options);
  emulate_pair_products(false);
  hwy::DisableTargets(0);
  EXPECT_TRUE(used_pairs);
  EXPECT_GE(summary.cases, *options.cases);
  for (const Failure& failure : summary.failures) {
    ADD_FAILURE() << failure.property << " on " << failure.probe;
  }
}

}  // namespace
}  // namespace attncheck::simd
