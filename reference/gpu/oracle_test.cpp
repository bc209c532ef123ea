#include "reference/gpu/oracle.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "judge/part.h"
#include "reference/error_sums.h"
#include "reference/gpu/testing.h"

namespace attncheck::reference::gpu {
namespace {

using testing::attention_case;
using testing::noise;
using testing::with_grad_out;

Tensor integers(const std::vector<double>& values) {
  return Tensor::from_values(DType::i32, {std::ssize(values)}, values);
}

Tensor random_mask(const Shape& shape) {
  std::vector<double> bits = noise(DType::f32, shape, 7).values();
  std::ranges::transform(bits, bits.begin(), [](double x) { return x > -0.5 ? 1.0 : 0.0; });
  return Tensor::from_values(DType::boolean, shape, bits);
}

// Between them they have every option that is covered.
std::vector<Case> cases_with_options(int64_t queries, int64_t keys, int64_t d) {
  const auto base = [&](DType dtype, const std::string& params) {
    return attention_case(dtype, {2, 2, 1, queries, keys, d, d + 1}, params);
  };
  const auto number = [](int64_t count) { return static_cast<double>(count); };
  Case padded = base(DType::bf16, R"({"causal": true, "align": "bottom_right", "lse_base": "2"})");
  padded.inputs["kv_len"] = integers({number(keys), number(queries / 2)});
  padded.inputs["v"].select(0, 1).slice(1, queries / 2, keys).fill(NAN);

  Case windowed = base(DType::f16, R"({"window_left": 3, "window_right": 1, "softcap": 2,
                                       "align": "top_left", "lse_sinks": false})");
  windowed.inputs["sinks"] = noise(DType::f32, {2}, 5);
  windowed.inputs["alibi_slopes"] = noise(DType::f32, {2, 2}, 6, 0.1);

  Case masked = base(DType::f32, R"({"scale": -0.7, "lse_empty": "inf"})");
  masked.inputs["mask"] = random_mask({2, 1, queries, keys});
  masked.inputs["mask"].select(2, 1).fill(0);
  masked.inputs["bias"] = noise(DType::f32, {2, 1, keys}, 8);
  masked.inputs["bias"].set({1, 0, 2}, -INFINITY);

  Case packed = attention_case(DType::bf16, {1, 4, 2, queries, keys, d, d},
                               R"({"attention_chunk": 4, "align": "bottom_right"})");
  packed.inputs["cu_seqlens"] = integers({0, 2, 2, 3, number(queries)});
  packed.inputs["cu_seqlens_k"] = integers({0, 3, 4, 4, number(keys)});
  return {padded, windowed, masked, packed};
}

void expect_near(const std::string& what, const std::vector<double>& got,
                 const std::vector<double>& wanted, double share) {
  ASSERT_EQ(got.size(), wanted.size()) << what;
  for (size_t i = 0; i < got.size(); ++i) {
    // A gradient that is 0 by symmetry has the size of f64's rounding.
    const double tolerance = share * std::abs(wanted[i]) + 1e-13;
    if (!same_value(got[i], wanted[i]) && !(std::abs(got[i] - wanted[i]) <= tolerance)) {
      FAIL() << what << " " << i << ": " << got[i] << " for " << wanted[i];
    }
  }
}

void expect_cpu_oracles_answers(const Problem& problem, const std::string& contract_name,
                                const std::shared_ptr<Device>& device = testing::oracle_device()) {
  SCOPED_TRACE(problem.given.describe() + " under " + contract_name);
  const Contract contract = Contract::parse(contract_name);
  const Delegated got = Oracle(problem, venue_on(device)).download(contract);
  Expectation cpu(problem, /*digits50_work=*/0);
  EXPECT_EQ(got.allowances.out_of_range, cpu.allowances(contract).out_of_range);
  // Either may sum bounds in f32, and this is the oracle's share of a budget.
  constexpr double kShare = 0x1p-10;
  for (const auto& [name, wanted] : cpu.allowances(contract).outputs) {
    const Allowance& own = got.allowances.outputs.at(name);
    EXPECT_TRUE(testing::matches(got.outputs.at(name), cpu.outputs().at(name), 1e-12)) << name;
    expect_near(name + "'s budget", own.budget, wanted.budget, kShare);
    expect_near(name + "'s sigma", own.sigma, wanted.sigma, kShare);
    expect_near(name + "'s magnitude", own.magnitude, wanted.magnitude, kShare);
    EXPECT_EQ(own.independent_rows, wanted.independent_rows) << name;
    EXPECT_EQ(own.longest_sum, wanted.longest_sum) << name;
    EXPECT_EQ(own.may_lean, wanted.may_lean) << name;
  }
}

// Has room for one tile of queries at a time, and notes the most memory that was in use.
class CrampedDevice : public testing::RelayDevice {
 public:
  int64_t scratch_bytes() override { return 0; }

  std::shared_ptr<std::byte> allocate(int64_t bytes) override {
    const std::shared_ptr<std::byte> memory = RelayDevice::allocate(bytes);
    peak = std::max(peak, in_use_ += bytes);
    return {memory.get(), [this, memory, bytes](std::byte* /*data*/) { in_use_ -= bytes; }};
  }

  int64_t peak = 0;

 private:
  int64_t in_use_ = 0;
};

TEST(GpuOracle, AnswersAndGradientsAreThoseOf50Digits) {
  for (const Case& given : cases_with_options(5, 7, 3)) {
    const Problem problem = validate(with_grad_out(given));
    const Delegated got =
        Oracle(problem, venue_on(testing::oracle_device())).download(Contract::strict());
    Expectation exact(problem, /*digits50_work=*/INFINITY);
    ASSERT_EQ(exact.oracle(), "50 digits");
    for (const auto& [name, values] : exact.outputs()) {
      EXPECT_TRUE(testing::matches(got.outputs.at(name), values, 1e-14))
          << name << " with " << given.params.describe();
    }
  }
}

TEST(GpuOracle, BudgetsAreTheCpuOraclesUnderEachKindOfContract) {
  for (const Case& given : cases_with_options(9, 37, 5)) {
    for (const char* contract : {"strict", "eager,truncated", "tf32,values=f16,polynomial-exp2"}) {
      expect_cpu_oracles_answers(validate(with_grad_out(given)), contract);
    }
  }
}

TEST(GpuOracle, TilesAndPassesEndAnywhere) {
  const auto cramped = std::make_shared<CrampedDevice>();
  for (const Case& given : cases_with_options(70, 135, 9)) {
    expect_cpu_oracles_answers(validate(with_grad_out(given)), "fused", cramped);
  }
  const Case wide = attention_case(DType::f16, {1, 1, 1, 3, 20, 131, 130});
  expect_cpu_oracles_answers(validate(with_grad_out(wide)), "fused");
  const Case far = attention_case(DType::bf16, {1, 1, 1, 270, 400, 4, 4},
                                  R"({"causal": true, "window_left": 9, "align": "bottom_right"})");
  expect_cpu_oracles_answers(validate(with_grad_out(far)), "fused");
}

TEST(GpuOracle, BoundsInF32AreThoseInF64) {
  const Case given = attention_case(DType::bf16, {1, 1, 1, 512, 2100, 8, 8},
                                    R"({"causal": true, "align": "bottom_right"})");
  const Problem problem = validate(given);
  const Solver solver(problem, venue_on(testing::oracle_device()));
  ASSERT_TRUE(solver.layout_of(solver.sequences()[0]).suits_f32());
  expect_cpu_oracles_answers(problem, "fused");

  given.inputs.at("v").set({0, 0, 5, 5}, 1e30);
  const Solver of_huge(validate(given), venue_on(testing::oracle_device()));
  EXPECT_FALSE(of_huge.layout_of(of_huge.sequences()[0]).suits_f32());
}

TEST(GpuOracle, JudgesAPartOfACase) {
  Case given = attention_case(DType::f16, {2, 6, 2, 50, 50, 8, 8},
                              R"({"causal": true, "empty_rows": "any"})");
  given.inputs["alibi_slopes"] = noise(DType::f32, {6}, 6, 0.1);
  given.inputs["mask"] = random_mask({6, 50, 50});
  given.inputs["mask"].select(1, 20).fill(0);
  expect_cpu_oracles_answers(oracle_part(validate(given), {Range{7, 45}, Range{2, 5}}), "fused");
}

TEST(GpuOracle, NamesWhatOverflows) {
  for (const char* input : {"q", "k", "v", kGradOut}) {
    Case given = with_grad_out(attention_case(DType::f16, {1, 1, 1, 6, 9}, R"({"scale": 2})"));
    given.inputs[input] = noise(DType::f16, given.inputs[input].shape(), 9, 3e4);
    const Problem problem = validate(given);
    const Contract contract = Contract::parse("eager,values=f16");
    const auto overflow = Expectation(problem, 0).allowances(contract).out_of_range;
    ASSERT_TRUE(overflow) << input;
    Oracle oracle(problem, venue_on(testing::oracle_device()));
    EXPECT_EQ(oracle.answers(contract)->traits.out_of_range, overflow);
  }
}

TEST(GpuOracle, MemoryIsLinearInTheLength) {
  const auto peak_at = [](int64_t length) {
    const auto device = std::make_shared<CrampedDevice>();
    const Case given = attention_case(DType::bf16, {1, 1, 1, length, length, 4, 4});
    Solver(validate(given), venue_on(device)).solve(Contract::fused().for_storage(DType::bf16));
    return static_cast<double>(device->peak);
  };
  EXPECT_LT(peak_at(384), 3.1 * peak_at(128));
}

}  // namespace
}  // namespace attncheck::reference::gpu
