#include "properties/diagnosis/diagnosis.h"

#include <gtest/gtest.h>

#include "core/testing.h"
#include "properties/comparison.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

using testing::mentions;
using testing::softmax_case;

Tensor answer(const Case& reading, DType dtype = DType::f32) {
  return Expectation(validate(reading), 0).outputs().at("out").cast(dtype);
}

std::string diagnosis_of(const Case& given, const Tensor& out) {
  const ComparedResult result =
      compare(validate(given), {}, {{"result", {{"out", out}}, Contract::fused()}}).results[0];
  EXPECT_EQ(result.judgement.outcome, Outcome::fail);
  return join(result.diagnosis, "\n");
}

TEST(Diagnosis, NamesTheParameterThatAKernelReadDifferently) {
  const std::tuple<const char*, const char*, const char*> readings[] = {
      {"softmax-bottom-right", "align=top_left", "other causal corner"},
      {"softmax-everything", "window_left=4", "window_left one key wider"},
      {"softmax-everything", "window_right=2", "window_right one key wider"},
      {"softmax-everything", "softcap=0", "ignores the softcap"},
      {"softmax-top-left", "scale=0.505", "scale 1.01 times"},
      {"softmax-packed", "align=top_left", "other causal corner"},
      {"gated-delta-grouped", "scale=1", "does not scale the queries"},
      {"rope", "interleaved=true", "other RoPE pairing"},
      {"hybrid-causal", "linear_scope=all", "linear_scope=all"},
      {"axial-pooled-sparse", "pooling=all", "pooling=all"}};
  for (const auto& [vector, assignment, text] : readings) {
    const Case given = testing::load_vector(vector);
    EXPECT_TRUE(
        mentions(diagnosis_of(given, answer(with_params(validate(given), {assignment}))), text));
  }
}

TEST(Diagnosis, NamesAnIgnoredStateAndTheOtherHeadMapping) {
  const Case linear = testing::load_vector("linear-carry");
  EXPECT_TRUE(mentions(
      diagnosis_of(linear, answer(without_inputs(validate(linear), {"state_s", "state_z"}))),
      "state ignored"));

  const Case grouped = testing::load_vector("softmax-gqa");
  Case tiled = grouped;
  for (const char* name : {"k", "v"}) {
    tiled.inputs[name] = concatenate({grouped.inputs.at(name), grouped.inputs.at(name)}, 1);
  }
  EXPECT_TRUE(mentions(diagnosis_of(grouped, answer(tiled)), "h mod Hkv"));
}

TEST(Diagnosis, BlamesEmptyRowsOnlyIfTheOthersAreRight) {
  Case given = testing::load_vector("softmax-top-left");
  const Tensor& mask = given.inputs["mask"] =
      Tensor::zeros(DType::boolean, {given.inputs.at("q").dim(2), 1});
  mask.fill(1);
  mask.select(0, 1).fill(0);
  const Tensor out = answer(given);
  for (const double wrong : {0.5, double{NAN}}) {
    out.select(2, 1).fill(wrong);
    EXPECT_TRUE(mentions(diagnosis_of(given, out), "rows that see no key"));
  }
  out.select(2, 2).fill(7);
  EXPECT_FALSE(mentions(diagnosis_of(given, out), "rows that see no key"));
}

TEST(Diagnosis, SaysThatAKeyBelongsToAnotherSequence) {
  const Kernel joins_sequences = [](const Problem& problem, const TensorMap& outputs) {
    const Case joined = without_inputs(problem, {"cu_seqlens", "cu_seqlens_k", "state_s"});
    outputs.at("out").copy_from(answer(joined));
  };
  for (const char* name : {"softmax-packed", "linear-packed", "gated-delta-packed"}) {
    Case stored = testing::load_vector(name);
    stored.params = stored.params.without("causal");
    const Problem problem = validate(stored);
    const auto kernel =
        make_implementation({.name = "joins"}, {{problem.variant->name, joins_sequences}});
    EXPECT_TRUE(mentions(read_out_weights(problem, *kernel, Contract::fused()).value_or(""),
                         "which cu_seqlens hides"));
  }
}

TEST(Diagnosis, NamesALayoutANarrowerTypeAndALooserContract) {
  const Case given = softmax_case(DType::f32, 4, 16, 16, 8);
  const Tensor right = answer(given);
  EXPECT_TRUE(
      mentions(diagnosis_of(given, right.swap_axes(1, 2).reshape(right.shape())), "--layout"));

  const Case narrow = with_types(validate(given), {DType::bf16}).to_case();
  const Case widened = with_types(validate(narrow), {DType::f32}).to_case();
  EXPECT_TRUE(mentions(diagnosis_of(widened, answer(narrow, DType::bf16).cast(DType::f32)),
                       "--dtype bf16"));

  // f16 has as many fraction bits as TF32.
  EXPECT_TRUE(
      mentions(diagnosis_of(given, answer(with_types(validate(given), {DType::f16}).to_case())),
               "--precision tf32"));
}

TEST(Diagnosis, NamesNothingForAnOutputThatNothingExplains) {
  const Case given = testing::load_vector("softmax-everything");
  EXPECT_EQ(diagnosis_of(given, testing::noise(DType::f32, given.expected.at("out").shape(), 9)),
            "");
}

TEST(Diagnosis, SaysWhichQuerySeesWhichHiddenKey) {
  const Case given = softmax_case(DType::f32, 1, 70, 70, 8, R"({"causal": true})");
  const auto leaky_answer = [](const Problem& problem) {
    Case leaky = with_params(problem, {"causal=false"});
    leaky.inputs["mask"] = make_tensor(DType::boolean, {70, 70}, 0, [](const Element& e) {
      return e[1] <= e[0] || (e[0] == 65 && e[1] == 66) ? 1 : 0;
    });
    return Expectation(validate(leaky), 0).outputs();
  };
  const Kernel kernel = [&](const Problem& problem, const TensorMap& outputs) {
    for (const auto& [name, tensor] : leaky_answer(problem)) {
      outputs.at(name).copy_from(tensor);
    }
  };
  const auto implementation = make_implementation({.name = "leaky"}, {{"softmax", kernel}});
  for (const std::string& text :
       {diagnosis_of(given, leaky_answer(validate(given)).at("out").cast(DType::f32)),
        read_out_weights(validate(given), *implementation, Contract::fused()).value_or("")}) {
    EXPECT_TRUE(mentions(text, "query 65 gives weight"));
    EXPECT_TRUE(mentions(text, "to key 66, which causal=true hides"));
  }
}

}  // namespace
}  // namespace attncheck
