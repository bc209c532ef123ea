// Where a diagnosis places a fault, what it calls it, and what it advises.
#include <gtest/gtest.h>

#include <bit>
#include <cstring>

#include "core/testing.h"
#include "properties/comparison.h"
#include "properties/diagnosis/testing.h"
#include "properties/variants/suite.h"
#include "selftest/selftest.h"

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

Case batch_of_heads(DType dtype) {
  return {"softmax",
          Params(),
          {{"q", noise(dtype, {4, 3, 24, 16}, 1)},
           {"k", noise(dtype, {4, 3, 40, 16}, 2)},
           {"v", noise(dtype, {4, 3, 40, 16}, 3)}}};
}

TEST(Findings, OneRowOfZerosAmongManyIsNamed) {
  const Case given = softmax_case(DType::bf16, 1, 1536, 4096, 16);
  const Tensor out = right_out(given);
  out.select(2, 1363).fill(0);
  const std::string said = said_of_out(given, out);
  EXPECT_TRUE(said.starts_with("out is wrong in part: only row 1,363")) << said;
  EXPECT_TRUE(mentions(said, "zeros"));
}

TEST(Findings, OneRowATenthTooLargeIsNamedAndGetsNoAdvice) {
  const Case given = softmax_case(DType::bf16, 4, 512, 2048, 64);
  const Tensor out = right_out(given);
  multiply(out.select(2, 500).select(1, 2), 1.1);
  const ComparedResult result = compared(given, {{"out", out}});
  EXPECT_EQ(result.judgement.scores[0].over_budget, 0);
  EXPECT_EQ(result.judgement.outcome, Outcome::fail);
  ASSERT_EQ(result.diagnosis.size(), 2);
  EXPECT_EQ(result.diagnosis[0], "out is wrong in part: only head 2, row 500");
  EXPECT_TRUE(mentions(result.diagnosis[1], "the right one times 1.1"));
}

TEST(Findings, OneHeadsScaleIsNamedAndFailsUnderEagerToo) {
  const Case given = softmax_case(DType::bf16, 9, 128, 128, 32, R"({"causal": true})");
  const Problem problem = validate(given);
  for (const auto& [factor, contract] : {std::pair(1.02, "fused"), std::pair(1.05, "eager")}) {
    Case off = given;
    off.params = off.params.with_real("scale", factor * problem.params.real("scale"));
    const Tensor out = right_out(given);
    out.select(1, 4).copy_from(right_out(off).select(1, 4));
    const std::string said = said_of(given, {{"out", out}}, contract);
    EXPECT_TRUE(said.starts_with("out is wrong in part: only head 4\n")) << said;
    EXPECT_TRUE(mentions(said, fmt::format("a scale {} times", factor)));
    EXPECT_FALSE(mentions(said, "--precision"));
  }
}

TEST(Findings, NoiseThatFitsALooserContractGetsNoAdviceIfItIsLocal) {
  const Case given = softmax_case(DType::f32, 6, 64, 64, 32);
  const Tensor rough = outputs_of("tf32-operands", given).at("out");
  EXPECT_TRUE(mentions(said_of_out(given, rough), "--precision tf32"));
  const Tensor out = right_out(given);
  out.select(1, 3).copy_from(rough.select(1, 3));
  EXPECT_EQ(compared(given, {{"out", out}}, "tf32").judgement.outcome, Outcome::pass);
  EXPECT_EQ(said_of_out(given, out), "out is wrong in part: only head 3");
}

TEST(Findings, LateRowsAreNamedByTheFirst) {
  const Case given = softmax_case(DType::bf16, 2, 5000, 32, 16);
  Case other = given;
  other.inputs["kv_len"] = Tensor::from_values(DType::i64, {1}, {{31}});
  const Tensor out = right_out(given);
  out.slice(2, 4096, 5000).copy_from(right_out(other).slice(2, 4096, 5000));
  const std::string said = said_of_out(given, out);
  EXPECT_TRUE(said.starts_with("out is wrong in part: only rows from 4,096 on\n")) << said;
  EXPECT_TRUE(mentions(said, "the last 1 keys dropped"));
}

TEST(Findings, ValuesInTheWrongPlacesAreNamed) {
  const Case given = batch_of_heads(DType::bf16);
  const Tensor right = right_out(given);
  const std::string copied = said_of_out(given, right.slice(0, 0, 1).broadcast_to(right.shape()));
  EXPECT_TRUE(mentions(copied, "only batch items past the first\n"));
  EXPECT_TRUE(mentions(copied, "holds those of batch item 0, head 0, row 0"));

  const Tensor swapped =
      concatenate({right.slice(1, 0, 1), right.slice(1, 2, 3), right.slice(1, 1, 2)}, 1);
  EXPECT_TRUE(mentions(said_of_out(given, swapped), "the right values, permuted: "));
  const Tensor transposed = right.swap_axes(2, 3).reshape(right.shape());
  EXPECT_TRUE(mentions(said_of_out(given, transposed), "the right values, permuted"));

  Case other = given;
  other.inputs["q"] = noise(DType::bf16, right.shape(), 9);
  EXPECT_FALSE(mentions(said_of_out(given, right_out(other)), "permuted"));
}

TEST(Findings, AStateAndAGradientAreGradedAndPlacedByHead) {
  Case linear = softmax_case(DType::bf16, 16, 128, 128, 16);
  linear.variant = "linear";
  TensorMap outputs = right_outputs(linear);
  multiply(outputs.at("final_s").select(1, 5), 1.05);
  EXPECT_TRUE(mentions(said_of(linear, outputs), "final_s is wrong in part: only head 5"));

  Case backward = softmax_case(DType::bf16, 24, 64, 64, 16);
  backward.inputs[kGradOut] = noise(DType::bf16, {1, 24, 64, 16}, 4);
  outputs = right_outputs(backward);
  multiply(outputs.at("grad.q").select(1, 7), 1.02);
  const ComparedResult result = compared(backward, outputs);
  EXPECT_EQ(result.diagnosis.at(0), "grad.q is wrong in part: only head 7");
  for (const OutputScore& score : result.judgement.scores) {
    EXPECT_LT(score.grade, score.grade_limit) << score.output;
  }
}

TEST(Findings, MemoryThatWasNeverWrittenIsNamed) {
  const Case given = softmax_case(DType::f32, 1, 70, 16, 16);
  const Tensor out = right_out(given);
  const Tensor tail = out.slice(2, 64, 70);
  std::memset(tail.data(), 0xff, tail.byte_count());
  EXPECT_TRUE(mentions(said_of_out(given, out), "only rows from 64 on"));
  EXPECT_TRUE(mentions(said_of_out(given, out), "torch.empty"));

  std::vector<float> leftovers(tail.size());
  for (size_t i = 0; i < leftovers.size(); ++i) {
    leftovers[i] = std::bit_cast<float>(static_cast<uint32_t>(mix(1, i)));
  }
  tail.assign(leftovers);
  EXPECT_TRUE(mentions(said_of_out(given, out), "torch.empty"));

  tail.fill(NAN);
  EXPECT_FALSE(mentions(said_of_out(given, out), "torch.empty"));
}

TEST(Findings, AWrongRopeBaseIsFitted) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Case given{"rope", Params(), {{"x", noise(dtype, {1, 2, 200, 32}, 1)}}};
    for (const std::string base : {"500000", "1000000", "75000"}) {
      const Tensor out = right_out(with_params(validate(given), {"base=" + base}));
      EXPECT_TRUE(mentions(said_of_out(given, out), "base=" + base + ", not 10000"));
    }
  }
}

TEST(Findings, TheAlibiLseOfFlashAttentionIsNamed) {
  Case given =
      softmax_case(DType::f16, 2, 24, 40, 16, R"({"causal": true, "align": "bottom_right"})");
  Case by_key = given;
  const Tensor slopes = given.inputs["alibi_slopes"] =
      Tensor::from_values(DType::f32, {2}, {{0.25, 0.0625}});
  by_key.inputs["bias"] = make_tensor(DType::f16, {1, 2, 1, 40}, 0, [&](const Element& e) {
    return slopes.at({e[1]}) * static_cast<double>(e[3]);
  });
  const std::string said = said_of(given, right_outputs(by_key));
  EXPECT_TRUE(said.starts_with("out is right, and the error is in lse")) << said;
  EXPECT_TRUE(mentions(said, "FlashAttention 2"));
}

TEST(Findings, ASumThatStallsIsASixteenBitAccumulator) {
  const Case given = softmax_case(DType::f16, 1, 1, 4096, 64);
  given.inputs.at("q").fill(0);
  given.inputs.at("k").fill(0);
  given.inputs.at("v").fill(1);
  const Tensor out = right_out(given);
  out.fill(0.5);
  const std::string said = said_of_out(given, out);
  EXPECT_TRUE(mentions(said, "16-bit accumulator"));
  EXPECT_FALSE(mentions(said, "eager"));
  out.fill(0.75);
  EXPECT_FALSE(mentions(said_of_out(given, out), "accumulator"));
}

TEST(Findings, EachHardwareIsAdvisedItsOwnContract) {
  const auto plain = [](DType dtype) { return softmax_case(dtype, 2, 256, 32, 16); };
  const Case subnormal = plain(DType::f16);
  subnormal.inputs.at("v").select(3, 0).fill(0x1p-15);
  Case offset = plain(DType::bf16);
  offset.inputs["v"] =
      make_tensor(DType::bf16, {1, 2, 32, 16}, 1, [](const Element& e) { return 6 + e.normal(); });
  const std::tuple<const char*, const char*, Case> kernels[] = {
      {"bf16-products", "strict,bf16-products", plain(DType::f32)},
      {"polynomial-exp2", "strict,polynomial-exp2", plain(DType::f32)},
      {"flushed-f16", "strict,flush-f16", subnormal},
      {"truncated-operands", "strict,truncated-operands", offset},
      {"truncated-conversions", "strict,truncated", plain(DType::bf16)},
      {"values-in-f16", "strict,values=f16", softmax_case(DType::f16, 2, 64, 128, 16)},
      {"tf32-operands", "tf32", plain(DType::f32)}};
  for (const auto& [kernel, contract, given] : kernels) {
    const TensorMap outputs = outputs_of(kernel, given);
    const std::string said = said_of(given, outputs, "strict");
    EXPECT_TRUE(mentions(said, std::string("--precision ") + contract)) << kernel;
    EXPECT_EQ(compared(given, outputs, contract).judgement.outcome, Outcome::pass) << kernel;
  }
}

TEST(Findings, AnEmptyResultGetsNoVerdict) {
  const Case given = softmax_case(DType::bf16, 2, 0, 8, 8);
  const SavedResult empty{"result", right_outputs(given), Contract::fused()};
  EXPECT_EQ(compare(validate(given), {}, {empty}).results[0].judgement.outcome,
            Outcome::uninformative);
}

}  // namespace
}  // namespace attncheck
