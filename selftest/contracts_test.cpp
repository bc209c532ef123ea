// What each contract lets through, and what none does.
#include <gtest/gtest.h>

#include <algorithm>

#include "core/testing.h"
#include "judge/judge.h"
#include "properties/checks/execution.h"
#include "properties/comparison.h"
#include "selftest/selftest.h"

namespace attncheck {
namespace {

using testing::mentions;
using testing::noise;
using testing::softmax_case;

Judgement judge_kernel(const Case& given, const std::string& kernel, const std::string& contract) {
  Expectation expectation(validate(given), 0);
  const Execution run = execute(*find_selftest_kernel(kernel), expectation.problem());
  EXPECT_TRUE(run.done()) << kernel << ": " << run.result.message;
  return judge(expectation, run.outputs, Contract::parse(contract), {Grading::random_inputs});
}

Tensor filled(DType dtype, const Shape& shape, double value) {
  const Tensor tensor = Tensor::zeros(dtype, shape);
  tensor.fill(value);
  return tensor;
}

Tensor shifted(const Tensor& tensor, double offset) {
  std::vector<double> values = tensor.values();
  std::ranges::transform(values, values.begin(), [&](double value) { return value + offset; });
  return Tensor::from_values(tensor.dtype(), tensor.shape(), values);
}

// The right answer, but for one number throughout the first row.
Judgement judge_first_row(const Case& given, double value, const Contract& contract) {
  Expectation expectation(validate(given), 0);
  const Tensor out = expectation.outputs().at("out").cast(expectation.problem().storage);
  out.reshape({out.size() / out.dim(-1), out.dim(-1)}).select(0, 0).fill(value);
  return judge(expectation, {{"out", out}}, contract, {Grading::off});
}

std::vector<Contract> every_contract(DType storage) {
  std::vector<Contract> contracts = Contract::ladder(storage);
  for (const Relaxation& relaxation : Contract::hardware(storage)) {
    contracts.push_back(Contract::parse("eager").with(relaxation.text));
  }
  return contracts;
}

// Under eager, the scores of the first three rows round to steps of 64, so they may get any
// weights.
Case padded_rows() {
  Case padded = softmax_case(DType::bf16, 2, 64, 64, 32);
  padded.inputs["bias"] = Tensor::zeros(DType::bf16, {64, 64});
  padded.inputs["bias"].slice(0, 0, 3).fill(-1e4);
  return padded;
}

TEST(Contracts, NonePassesAnOutputOutsideTheRangeOfItsValues) {
  const Case padded = padded_rows();
  for (const Contract& contract : every_contract(DType::bf16)) {
    EXPECT_EQ(judge_first_row(padded, 9984, contract).outcome, Outcome::fail) << contract.name();
  }
  EXPECT_EQ(judge_kernel(padded, "eager", "eager").outcome, Outcome::pass);
}

TEST(Contracts, TheRangeIsThatOfEachChannelAndOfTheVisibleKeys) {
  Case padded = padded_rows();
  padded.inputs["kv_len"] = filled(DType::i64, {1}, 8);
  const Tensor visible = padded.inputs["v"].slice(2, 0, 8);
  visible.fill(1);
  visible.select(2, 0).fill(1.5);
  const Contract eager = Contract::parse("eager");
  EXPECT_EQ(judge_first_row(padded, 1.5, eager).outcome, Outcome::pass);
  EXPECT_TRUE(mentions(judge_first_row(padded, 0.5, eager).reason, "range of the values"));
}

TEST(Contracts, AnOverflowExcusesNoNumberThatTheFormulaCannotGive) {
  const auto large = [](const Shape& shape) { return noise(DType::f16, shape, 1, 300); };
  const auto usual = [](const Shape& shape) { return noise(DType::f16, shape, 2); };
  const Shape head = {1, 1, 16, 8};
  const TensorMap attention = {{"q", large(head)}, {"k", large(head)}, {"v", usual(head)}};
  const Contract eager = Contract::parse("eager");
  for (const Case& overflowing :
       {Case{"softmax", Params(), attention}, Case{"linear", Params(), attention},
        Case{"rmsnorm", Params(), {{"x", large({1, 4, 8})}, {"weight", usual({8})}}}}) {
    SCOPED_TRACE(overflowing.variant);
    EXPECT_EQ(judge_first_row(overflowing, 0, eager).outcome, Outcome::out_of_range);
    EXPECT_TRUE(mentions(judge_first_row(overflowing, 99, eager).reason, "no rounding can give"));
  }
}

TEST(Contracts, ARotationKeepsItsLengthHoweverCoarseItsAngleIs) {
  const Case far{"rope",
                 Params::parse(R"({"position_offset": 1000000000})"),
                 {{"x", filled(DType::f32, {1, 1, 4, 2}, 1)}}};
  EXPECT_NE(judge_first_row(far, -1, Contract::fused()).outcome, Outcome::fail);
  EXPECT_EQ(judge_first_row(far, 3, Contract::fused()).outcome, Outcome::fail);
}

TEST(Contracts, EagerCatchesAnIgnoredSoftcap) {
  Case capped = softmax_case(DType::bf16, 1, 32, 32, 16, R"({"softcap": 50})");
  // All scores are near -128, which the cap presses together.
  capped.inputs["q"].select(3, 0).fill(-32);
  capped.inputs["k"].select(3, 0).fill(16);
  capped.inputs["q"].select(3, 1).fill(16);
  EXPECT_NE(judge_kernel(capped, "eager", "eager").outcome, Outcome::fail);
  EXPECT_EQ(judge_kernel(capped, "large-cap-ignored", "eager").outcome, Outcome::fail);
}

// With one channel the scores are exact, so the rounding of lse is nearly all of the error.
Case high_exact_scores() {
  Case high = softmax_case(DType::f32, 4, 16, 200, 1, R"({"scale": 1})");
  high.inputs["q"].fill(0);
  high.inputs["v"].fill(1);
  high.inputs["bias"] = shifted(noise(DType::f32, {1, 4, 16, 200}, 4), 1000);
  return high;
}

TEST(Contracts, WeightsMayBeMadeFromLse) {
  Case high = high_exact_scores();
  for (const char* kernel :
       {"ring-of-eight", "many-merges", "flash-decoding", "weights-from-lse"}) {
    const Judgement judgement = judge_kernel(high, kernel, "strict");
    EXPECT_EQ(judgement.outcome, Outcome::pass) << kernel << ": " << judgement.reason;
    // Weights that are divided by their sum would give 1 to within a few roundings.
    EXPECT_GT(judgement.scores[0].max_ulps, 100) << kernel;
  }
  EXPECT_EQ(judge_first_row(high, 1.01, Contract::strict()).outcome, Outcome::fail);
  high.inputs[kGradOut] = noise(DType::f32, {1, 4, 16, 1}, 5);
  EXPECT_NE(judge_kernel(high, "backward-after-merges", "strict").outcome, Outcome::fail);
}

TEST(Contracts, AMergeMayRoundAtTheSizeOfAnEarlierPart) {
  // The last key has nearly all the weight, and a value far below the others.
  Case given = softmax_case(DType::f32, 2, 8, 16, 8);
  given.inputs["bias"] = Tensor::zeros(DType::f32, {16});
  given.inputs["bias"].slice(0, 15, 16).fill(20);
  given.inputs["v"].select(2, 15).fill(1e-5);
  const Judgement judgement = judge_kernel(given, "ring-by-sigmoid", "strict");
  EXPECT_EQ(judgement.outcome, Outcome::pass) << judgement.reason;
  EXPECT_GT(judgement.scores[0].max_ulps, 10000);

  // A value that the query does not see excuses nothing.
  Case hidden = given;
  hidden.inputs["mask"] = filled(DType::boolean, {16}, 1);
  hidden.inputs["mask"].slice(0, 0, 1).fill(0);
  hidden.inputs["v"] = given.inputs["v"].clone();
  hidden.inputs["v"].select(2, 0).fill(1e6);
  EXPECT_EQ(judge_first_row(hidden, 0, Contract::strict()).outcome, Outcome::fail);

  given.inputs[kGradOut] = noise(DType::f32, {1, 2, 8, 8}, 5);
  EXPECT_NE(judge_kernel(given, "backward-after-sigmoids", "strict").outcome, Outcome::fail);
}

TEST(Contracts, ABackwardPassMayDivideLast) {
  // A line of one cell is that cell, so the gradient of its kernel cancels to 0.
  for (const DType dtype : {DType::f32, DType::bf16}) {
    Case single{"axial_contract"};
    single.params = Params::parse(R"({"axis": 0})");
    single.inputs = {{"x", noise(dtype, {1, 1, 64, 65}, 1)},
                     {"kernel", noise(dtype, {64, 1, 1}, 2)},
                     {"valid", filled(DType::boolean, {1, 64}, 1)},
                     {kGradOut, noise(dtype, {1, 1, 64, 65}, 3)}};
    const Judgement judgement = judge_kernel(single, "autograd-rounded-operands", "strict");
    EXPECT_EQ(judgement.outcome, Outcome::pass) << judgement.reason;
  }
}

TEST(Contracts, AGradientOverATinyDivisorIsOutOfRange) {
  // 4 / 2^-15 is past f16's largest number, and 1 / 2^-15 is not.
  for (const double gradient : {1.0, 4.0}) {
    Case single{"axial_contract"};
    single.params = Params::parse(R"({"axis": 0})");
    single.inputs = {{"x", filled(DType::f16, {1, 1, 1}, 0x1p-4)},
                     {"kernel", filled(DType::f16, {1, 1}, 0x1p-15)},
                     {"valid", filled(DType::boolean, {1}, 1)},
                     {kGradOut, filled(DType::f16, {1, 1, 1}, gradient)}};
    const Judgement judgement = judge_kernel(single, "autograd-rounded-operands", "strict");
    EXPECT_NE(judgement.outcome, Outcome::fail) << judgement.reason;
    EXPECT_EQ(judgement.outcome == Outcome::out_of_range, gradient == 4) << judgement.reason;
  }
}

struct HardwareCase {
  const char* control;
  const char* relaxation;
  Case shows_it;
};

std::vector<HardwareCase> hardware_cases() {
  const auto plain = [](DType dtype) { return softmax_case(dtype, 2, 256, 32, 16); };
  // Both operands lose nearly all that TF32 can drop, and the remainders' product is left out.
  constexpr double kWorstSplit = 1 + 0x1p-10 - 0x1p-22 - 0x1p-23;
  const Case worst_split{"axial_contract",
                         Params::parse(R"({"axis": 0})"),
                         {{"x", filled(DType::f32, {1, 1, 1}, kWorstSplit)},
                          {"kernel", filled(DType::f32, {1, 1}, kWorstSplit)}}};
  Case subnormal = plain(DType::f16);
  subnormal.inputs["v"].select(3, 0).fill(0x1p-15);
  Case offset = plain(DType::bf16);
  offset.inputs["v"] = shifted(offset.inputs["v"], 6);
  return {{"three-tf32", "3xtf32", worst_split},
          {"bf16-products", "bf16-products", plain(DType::f32)},
          {"flushed-f16", "flush-f16", subnormal},
          {"truncated-operands", "truncated-operands", offset},
          {"truncated-conversions", "truncated", plain(DType::bf16)},
          {"polynomial-exp2", "polynomial-exp2", plain(DType::f32)},
          {"values-in-f16", "values=f16", softmax_case(DType::f16, 2, 64, 128, 16)}};
}

TEST(Contracts, EachRelaxationPassesItsHardwareWhichFailsWithout) {
  for (const auto& [control, relaxation, shows_it] : hardware_cases()) {
    EXPECT_EQ(judge_kernel(shows_it, control, "strict").outcome, Outcome::fail) << control;
    const Judgement relaxed = judge_kernel(shows_it, control, std::string("strict,") + relaxation);
    EXPECT_EQ(relaxed.outcome, Outcome::pass) << control << ": " << relaxed.reason;
  }
}

// In one row, the weighted values nearly cancel in every channel.
TEST(Contracts, ANarrowSumErrsByItsPartialSums) {
  const Case cancelling =
      load_case(ATTNCHECK_TEST_DATA "/regressions/hybrid-cancelling-sums.safetensors");
  const Judgement judgement = judge_kernel(cancelling, "values-in-f16", "strict,values=f16");
  EXPECT_EQ(judgement.outcome, Outcome::pass) << judgement.reason;
}

TEST(Contracts, NoRelaxationHidesAWrongScale) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    Case given = softmax_case(dtype, 2, 256, 16, 16, R"({"scale": 0.25})");
    Expectation expectation(validate(given), 0);
    given.params = given.params.with_real("scale", 0.25 * 1.05);
    const Tensor out = Expectation(validate(given), 0).outputs().at("out").cast(dtype);
    std::vector<Contract> contracts = Contract::ladder(dtype);
    for (const Relaxation& relaxation : Contract::hardware(dtype)) {
      contracts.push_back(Contract::fused().with(relaxation.text));
    }
    for (const Contract& contract : contracts) {
      EXPECT_EQ(judge(expectation, {{"out", out}}, contract).outcome, Outcome::fail)
          << name_of(dtype) << " " << contract.name();
    }
  }
}

TEST(Contracts, ASumOfValuesThatStallsIsNoPassUnderAnyContract) {
  // An f16 sum of ones stops at 2,048.
  Case ones = softmax_case(DType::f16, 1, 1, 4096, 8);
  ones.inputs["q"].fill(0);
  ones.inputs["v"].fill(1);
  EXPECT_EQ(judge_kernel(ones, "values-in-f16", "eager").outcome, Outcome::fail);
  EXPECT_EQ(judge_kernel(ones, "values-in-f16", "values=f16").outcome, Outcome::uninformative);
}

TEST(Contracts, AllowSubnormalKeysToBeFlushedBesideHugeQueries) {
  for (const DType dtype : {DType::bf16, DType::f32}) {
    Case given = softmax_case(dtype, 2, 64, 64, 8, R"({"scale": 2})");
    given.inputs["q"] = noise(dtype, {1, 2, 64, 8}, 1, 1e37);
    given.inputs["k"] = noise(dtype, {1, 2, 64, 8}, 2, 5e-39);
    EXPECT_NE(judge_kernel(given, "flush-to-zero", "strict").outcome, Outcome::fail);
    // Beside ordinary queries they cost nothing.
    given.inputs["q"] = noise(dtype, {1, 2, 64, 8}, 1);
    EXPECT_EQ(judge_kernel(given, "flush-to-zero", "strict").outcome, Outcome::pass);
  }
}

Outcome outcome_on_given(const Case& given, const Case& computed, const std::string& kernel) {
  Expectation expectation(validate(given), 0);
  const Execution run = execute(*find_selftest_kernel(kernel), validate(computed));
  return judge(expectation, run.outputs, Contract::strict(), {Grading::given_inputs}).outcome;
}

// The scores stay ordinary: the other of q and k grows as much.
Case with_faint(const std::string& variant, const std::string& faint, double size) {
  Case given = softmax_case(DType::bf16, 2, 64, 64, 16);
  given.variant = variant;
  given.inputs[faint] = noise(DType::bf16, {1, 2, 64, 16}, 4, size);
  if (faint != "v" && variant == "softmax") {
    given.inputs[faint == "q" ? "k" : "q"] = noise(DType::bf16, {1, 2, 64, 16}, 5, 1 / size);
  }
  return given;
}

TEST(Contracts, FailNoKernelThatFlushesNearTheBottomOfTheRange) {
  int suspects = 0;
  for (const char* variant : {"softmax", "linear"}) {
    for (const char* faint : {"q", "k", "v"}) {
      for (int exponent = -90; exponent >= -126; exponent -= 3) {
        const Case given = with_faint(variant, faint, std::ldexp(1, exponent));
        const Outcome outcome = outcome_on_given(given, given, "flush-to-zero");
        EXPECT_NE(outcome, Outcome::fail) << variant << " with " << faint << " at 2^" << exponent;
        suspects += outcome == Outcome::suspect ? 1 : 0;
      }
    }
  }
  EXPECT_GT(suspects, 0);
}

TEST(Contracts, AreNotLoosenedOnAdviceForAFlush) {
  Case given = softmax_case(DType::bf16, 2, 64, 128, 64);
  given.inputs["q"] = noise(DType::bf16, {1, 2, 64, 64}, 5, 5);
  int suspects = 0;
  for (const double exponent : {-119.25, -119.5, -119.75, -120.0}) {
    given.inputs["v"] = noise(DType::bf16, {1, 2, 128, 64}, 4, std::exp2(exponent));
    const Candidate flushing{find_selftest_kernel("flush-to-zero"), Contract::strict()};
    const ComparedResult result = compare(validate(given), {flushing}, {}).results.at(0);
    if (result.judgement.outcome == Outcome::suspect) {
      ++suspects;
      EXPECT_EQ(join(result.diagnosis, " ").find("--precision"), std::string::npos) << exponent;
    }
  }
  EXPECT_GT(suspects, 0);
}

TEST(Contracts, FailAWrongScaleBesideAFewSubnormalKeys) {
  const Case given = with_faint("softmax", "k", 1e-35);
  Case wrong = given;
  wrong.params = Params::parse(R"({"scale": 0.275})");
  EXPECT_EQ(outcome_on_given(given, given, "flush-to-zero"), Outcome::pass);
  EXPECT_EQ(outcome_on_given(given, wrong, "flush-to-zero"), Outcome::fail);
}

}  // namespace
}  // namespace attncheck
