#include "reference/evaluate.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cmath>

#include "core/testing.h"
#include "reference/budgets/budgets.h"
#include "reference/expectation.h"

namespace attncheck::reference {
namespace {

TEST(Reference, MatchesEveryOutsideVectorInEveryNumberType) {
  Names variants;
  for (const auto& file : testing::vector_files()) {
    const Case stored = load_case(file);
    const Problem problem = validate(stored);
    variants.push_back(stored.variant);
    ASSERT_FALSE(stored.expected.empty());
    for (const TensorMap& got :
         {evaluate_digits50(problem), evaluate_extended(problem), evaluate_f64(problem)}) {
      for (const auto& [name, expected] : stored.expected) {
        EXPECT_TRUE(testing::matches(got.at(name), expected, 1e-11)) << file << " " << name;
      }
    }
  }
  for (const std::string& variant : original_variants()) {
    EXPECT_TRUE(contains(variants, variant)) << variant;
  }
}

TEST(Reference, FiftyDigitsSurviveACancellationThatF64DoesNot) {
  const Case cancelling{"axial_contract",
                        Params::parse(R"({"axis": 0})"),
                        {{"x", Tensor::from_values(DType::f64, {1, 3, 1}, {{1e30, 1, -1e30}})},
                         {"kernel", Tensor::from_values(DType::f64, {3, 3}, std::vector(9, 1.0))}}};
  EXPECT_EQ(evaluate_digits50(validate(cancelling)).at("out").at({0, 0, 0}), 1);
  EXPECT_EQ(evaluate_f64(validate(cancelling)).at("out").at({0, 0, 0}), 0);
}

TEST(Reference, ANanComesOutExactlyWhereItIsRead) {
  const Case poisoned = testing::softmax_case(DType::f32, 1, 4, 4, 2, R"({"causal": true})");
  poisoned.inputs.at("v").set({0, 0, 2, 1}, NAN);
  poisoned.inputs.at("k").set({0, 0, 3, 0}, NAN);
  for (const double digits50_work : {0.0, kDigits50WorkForAnswers}) {
    const std::vector<double> out =
        Expectation(validate(poisoned), digits50_work).outputs().at("out").values();
    for (int i = 0; i < 8; ++i) {
      EXPECT_EQ(std::isnan(out[i]), i >= 5) << i;
    }
  }
}

// The formula on one query of a big case.
Problem one_query(Problem problem, int64_t query) {
  for (const char* name : {"q", "mask", "bias"}) {
    problem.inputs[name] = problem.input(name).slice(-2, query, query + 1);
  }
  problem.origins["Lq"] = {query, problem.dim("Lq")};
  problem.dims["Lq"] = 1;
  for (TensorSpec& spec : problem.output_specs) {
    spec.shape[2] = 1;
  }
  return problem;
}

TEST(TiledOracle, MatchesFiftyDigitsOnSampledRowsOnEveryTarget) {
  Case big = testing::softmax_case(DType::f32, 2, 301, 523, 19,
                                   R"({"causal": true, "align": "bottom_right", "window_left": 400,
                                       "softcap": 3, "lse_base": 2})");
  big.inputs["q"] = testing::noise(DType::f32, {1, 4, 301, 19}, 4, 2);
  big.inputs["bias"] = testing::noise(DType::f32, {301, 523}, 5);
  big.inputs["mask"] = testing::noise(DType::f32, {301, 523}, 6, 1e-45).cast(DType::boolean);
  big.inputs["sinks"] = testing::noise(DType::f32, {4}, 7);
  big.inputs["alibi_slopes"] = testing::noise(DType::f32, {4}, 8, 0.01);
  big.inputs["kv_len"] = Tensor::from_values(DType::i64, {1}, {{500}});
  const Problem problem = validate(big);
  for (const int64_t query : {0, 31, 32, 177, 300}) {
    const TensorMap truth = evaluate_digits50(one_query(problem, query));
    for (const auto target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target | HWY_STATIC_TARGET);
      const TensorMap tiled =
          softmax_budget(problem, Contract::strict().for_storage(DType::f32)).values;
      for (const auto& [name, expected] : truth) {
        EXPECT_TRUE(testing::matches(tiled.at(name).slice(2, query, query + 1), expected, 1e-13))
            << name << " " << query << " " << hwy::TargetName(target);
      }
    }
    hwy::SetSupportedTargetsForTest(0);
  }
}

TEST(Expectation, UsesAnOracleThatIsWiderThanTheCandidate) {
  const auto oracle = [](DType dtype, int64_t length) {
    return std::string(
        Expectation(validate(testing::softmax_case(dtype, 1, length, length, 8))).oracle());
  };
  EXPECT_EQ(oracle(DType::f64, 8), "50 digits");
  EXPECT_EQ(oracle(DType::f64, 300), "long double");
  EXPECT_EQ(oracle(DType::f32, 300), "tiled f64");
}

}  // namespace
}  // namespace attncheck::reference
