#include <gtest/gtest.h>

#include <cmath>

#include "core/testing.h"
#include "reference/budgets/budgets.h"
#include "reference/evaluate.h"
#include "reference/expectation.h"

namespace attncheck::reference {
namespace {

TEST(Gradients, MatchEveryOutsideVectorInEveryNumberType) {
  for (const auto& file : testing::vector_files("gradient_vectors")) {
    const Case stored = load_case(file);
    const Problem problem = validate(stored);
    for (const TensorMap& got : {differentiate_digits50(problem), differentiate_extended(problem),
                                 differentiate_f64(problem)}) {
      ASSERT_FALSE(got.empty());
      for (const auto& [name, gradient] : got) {
        EXPECT_TRUE(testing::matches(gradient, stored.expected.at(name), 1e-11))
            << file << " " << name;
      }
    }
    Expectation expectation(problem);
    for (const auto& [name, expected] : stored.expected) {
      EXPECT_TRUE(testing::matches(expectation.outputs().at(name), expected, 1e-11))
          << file << " " << name;
    }
  }
}

TEST(Gradients, TheDeltaRuleInChunksMatchesItsRecurrence) {
  int64_t longest = 0;
  for (const auto& file : testing::vector_files()) {
    Case stored = load_case(file);
    if (stored.variant != "gated_delta") {
      continue;
    }
    stored.inputs[kGradOut] = stored.expected.at("out").cast(stored.inputs.at("q").dtype());
    stored.expected.clear();
    const Problem problem = validate(stored);
    longest = std::max(longest, problem.dim("L"));
    const TensorMap chunkwise = differentiate_f64(problem, nullptr, /*form=*/1);
    for (const auto& [name, gradient] : differentiate_f64(problem)) {
      EXPECT_TRUE(testing::matches(chunkwise.at(name), gradient, 1e-11)) << file << " " << name;
    }
  }
  EXPECT_GT(longest, 64);
}

TEST(Gradients, SoftmaxInPanelsMatchesTheTape) {
  Case big = testing::softmax_case(
      DType::f32, 2, 71, 93, 5,
      R"({"causal": true, "align": "bottom_right", "window_left": 60, "softcap": 3})");
  big.inputs["q"] = testing::noise(DType::f32, {1, 4, 71, 5}, 4, 2);
  big.inputs["grad_out"] = testing::noise(DType::f32, {1, 4, 71, 5}, 9);
  big.inputs["bias"] = testing::noise(DType::f32, {4, 1, 93}, 5);
  big.inputs["sinks"] = testing::noise(DType::f32, {4}, 7);
  big.inputs["alibi_slopes"] = testing::noise(DType::f32, {4}, 8, 0.01);
  big.inputs["kv_len"] = Tensor::from_values(DType::i64, {1}, {{66}});
  const Problem problem = validate(big);
  const TensorMap panels =
      softmax_gradient_budget(problem, Contract::strict().for_storage(DType::f32)).values;
  for (const auto& [name, expected] : differentiate_extended(problem)) {
    EXPECT_TRUE(testing::matches(panels.at(name), expected, 1e-12)) << name;
  }
}

TEST(Gradients, LinearInScansMatchesTheTape) {
  for (const char* params :
       {"{}",
        R"({"causal": false, "normalize": "epsilon", "epsilon": 2, "scale": 0.3, "offset": 0.25})",
        R"({"feature_map": "identity", "normalize": "none"})"}) {
    Case linear = load_case(ATTNCHECK_TEST_DATA "/gradient_vectors/grad-linear-carry.safetensors");
    linear.params = Params::parse(params);
    const Problem problem = validate(linear);
    const TensorMap scans =
        linear_gradient_budget(problem, Contract::strict().for_storage(DType::f32)).values;
    for (const auto& [name, expected] : differentiate_extended(problem)) {
      EXPECT_TRUE(testing::matches(scans.at(name), expected, 1e-12)) << params << " " << name;
    }
  }
}

TEST(Gradients, WhatIsNeverReadGetsZeroAndChangesNothing) {
  Case clean = testing::softmax_case(DType::f32, 1, 3, 4, 2);
  clean.inputs["mask"] = Tensor::from_values(DType::boolean, {4}, {{1, 0, 1, 1}});
  clean.inputs["grad_out"] = testing::noise(DType::f32, {1, 1, 3, 2}, 4);
  const TensorMap expected = differentiate_f64(validate(clean));
  clean.inputs["k"].set({0, 0, 1, 0}, NAN);
  clean.inputs["v"].set({0, 0, 1, 1}, INFINITY);
  for (const double digits50_work : {0.0, kDigits50WorkForAnswers}) {
    Expectation expectation(validate(clean), digits50_work);
    for (const auto& [name, gradient] : expected) {
      EXPECT_TRUE(testing::matches(expectation.outputs().at(name), gradient, 1e-14)) << name;
    }
    EXPECT_EQ(expectation.outputs().at("grad.k").at({0, 0, 1, 0}), 0);
  }
}

}  // namespace
}  // namespace attncheck::reference
