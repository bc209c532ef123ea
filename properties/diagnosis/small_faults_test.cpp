// Faults that fit inside a looser contract, or inside the grades of the claimed one.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "core/testing.h"
#include "properties/diagnosis/testing.h"
#include "properties/generators/fill.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

using testing::compared;
using testing::mentions;
using testing::multiply;
using testing::noise;
using testing::outputs_of;
using testing::right_out;
using testing::right_outputs;
using testing::said_of;
using testing::said_of_out;
using testing::softmax_case;

Case causal_backward(int64_t heads, int64_t length) {
  Case given = softmax_case(DType::bf16, heads, length, length, 32, R"({"causal": true})");
  given.inputs[kGradOut] = noise(DType::bf16, {1, heads, length, 32}, 4);
  return given;
}

TEST(SmallFaults, ZerosGetNoAdviceWhereALooserContractCannotGradeThem) {
  const Case backward = causal_backward(1, 256);
  const TensorMap outputs = right_outputs(backward);
  outputs.at("grad.k").select(2, 255).fill(0);
  EXPECT_NE(compared(backward, outputs, "values=f16").judgement.outcome, Outcome::fail);
  const std::string said = said_of(backward, outputs);
  EXPECT_TRUE(said.starts_with("grad.k is wrong in part: only key 255\n")) << said;
  EXPECT_FALSE(mentions(said, "--precision")) << said;
}

TEST(SmallFaults, OneWrongElementGetsNoAdvice) {
  const Case given = softmax_case(DType::bf16, 1, 512, 512, 64, R"({"causal": true})");
  const Tensor out = right_out(given);
  out.select(3, 5).select(2, 500).fill(out.at({0, 0, 500, 5}) + 0.03);
  EXPECT_EQ(compared(given, {{"out", out}}, "values=f16").judgement.outcome, Outcome::pass);
  EXPECT_EQ(said_of_out(given, out), "out is wrong in part: only row 500, channel 5");
}

TEST(SmallFaults, AWrongChannelIsNamedWithAllItsRowsAndGetsNoAdvice) {
  const Case given = softmax_case(DType::bf16, 2, 128, 128, 64, R"({"causal": true})");
  const Tensor out = right_out(given);
  multiply(out.select(3, 63).select(1, 1), 0.97);
  EXPECT_EQ(said_of_out(given, out),
            "out is wrong in part: only head 1, channel 63\n"
            "in the wrong part, out is the right one times 0.97");

  // These rows are too few for a fit.
  const Case brief = softmax_case(DType::bf16, 4, 24, 24, 64, R"({"causal": true})");
  const Tensor shrunk = right_out(brief);
  multiply(shrunk.select(3, 63), 0.98);
  EXPECT_EQ(compared(brief, {{"out", shrunk}}, "truncated").judgement.outcome, Outcome::pass);
  EXPECT_EQ(said_of_out(brief, shrunk), "out is wrong in part: only channel 63");
}

TEST(SmallFaults, AWrongDenominatorIsNotTakenForTf32) {
  const Case given = softmax_case(DType::f32, 2, 64, 512, 32);
  Case padded = given;
  padded.inputs["sinks"] = Tensor::zeros(DType::f32, {2});
  const Tensor out = right_out(padded);
  EXPECT_EQ(compared(given, {{"out", out}}, "tf32").judgement.outcome, Outcome::pass);
  const std::string said = said_of_out(given, out);
  EXPECT_TRUE(mentions(said, "a denominator is off")) << said;
  EXPECT_FALSE(mentions(said, "--precision")) << said;
}

TEST(SmallFaults, ALossBeyondTwoTruncationsGetsNoAdvice) {
  const Case given = softmax_case(DType::bf16, 2, 128, 256, 32);
  const Tensor out = right_out(given);
  multiply(out, 0.99);
  EXPECT_EQ(compared(given, {{"out", out}}, "truncated").judgement.outcome, Outcome::pass);
  const std::string said = said_of_out(given, out);
  EXPECT_FALSE(mentions(said, "--precision")) << said;
}

TEST(SmallFaults, AnotherSoftcapIsFitted) {
  const Case given =
      softmax_case(DType::f16, 2, 256, 256, 64, R"({"causal": true, "softcap": 50})");
  multiply(given.inputs.at("q"), 1.25);
  const Tensor out = right_out(with_params(validate(given), {"softcap=30"}));
  const std::string said = said_of_out(given, out);
  EXPECT_TRUE(mentions(said, "another softcap: 30, not 50")) << said;
  EXPECT_FALSE(mentions(said, "--precision")) << said;
}

// Of a result that only a fit can fail.
ComparedResult compared_inside_grades(const Case& given, const TensorMap& outputs) {
  ComparedResult result = compared(given, outputs);
  EXPECT_EQ(result.judgement.outcome, Outcome::fail);
  for (const OutputScore& score : result.judgement.scores) {
    EXPECT_TRUE(score.over_budget == 0 && !score.grade_is_high()) << score.output;
  }
  return result;
}

TEST(SmallFaults, AFactorOnAChannelOfAGradientFails) {
  const Case given = causal_backward(2, 96);
  const TensorMap outputs = outputs_of("backward-fused", given);
  EXPECT_EQ(compared(given, outputs).judgement.outcome, Outcome::pass);
  multiply(outputs.at("grad.v").select(3, 7), 1.02);
  EXPECT_EQ(compared_inside_grades(given, outputs).diagnosis.at(0),
            "grad.v is wrong in part: only channel 7");
}

TEST(SmallFaults, AFactorOnAHeadOfTheDeltaRuleFails) {
  Case given = softmax_case(DType::bf16, 4, 128, 128, 32);
  given.variant = "gated_delta";
  multiply(given.inputs.at("k"), 1 / std::sqrt(32));
  given.inputs["beta"] = make_tensor(
      DType::bf16, {1, 4, 128}, 5, [](const Element& e) { return 1 / (1 + std::exp(e.normal())); });
  const TensorMap outputs = outputs_of("rounded-chunks", given);
  EXPECT_EQ(compared(given, outputs).judgement.outcome, Outcome::pass);
  multiply(outputs.at("out").select(1, 2), 1.016);
  EXPECT_EQ(compared_inside_grades(given, outputs).diagnosis.at(0),
            "out is wrong in part: only head 2");
}

TEST(SmallFaults, AFactorOnDeltaFailsAndIsNamed) {
  const Case given = causal_backward(2, 96);
  const TensorMap outputs = right_outputs(given);
  const std::vector<double> out = outputs.at("out").values();
  const std::vector<double> grad_out = given.inputs.at(kGradOut).values();
  Case on_keys = validate(given).forward().to_case();
  on_keys.inputs["v"] = given.inputs.at("k");
  const std::vector<double> mean_keys = right_out(on_keys).values();
  std::vector<double> grad_q = outputs.at("grad.q").values();
  for (size_t i = 0; i < grad_q.size(); ++i) {
    const size_t row = i / 32 * 32;
    const double delta = std::inner_product(&out[row], &out[row + 31] + 1, &grad_out[row], 0.0);
    grad_q[i] += 0.02 * delta * mean_keys[i] / std::sqrt(32);
  }
  outputs.at("grad.q").assign(grad_q);
  const Names said = compared_inside_grades(given, outputs).diagnosis;
  ASSERT_EQ(said.size(), 1);
  EXPECT_TRUE(mentions(said[0], "that is 0.98 times the right one")) << said[0];
}

TEST(SmallFaults, AGradientsFactorIsFittedOnTheWrongHead) {
  const Case given = causal_backward(6, 64);
  const TensorMap outputs = right_outputs(given);
  multiply(outputs.at("grad.q").select(1, 2), 1.03);
  const std::string said = said_of(given, outputs);
  EXPECT_TRUE(said.starts_with("grad.q is wrong in part: only head 2\n")) << said;
  EXPECT_TRUE(said.ends_with("the right one times 1.03")) << said;
}

}  // namespace
}  // namespace attncheck
