#include "judge/floors.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "core/testing.h"
#include "judge/scale_drift.h"

namespace attncheck {
namespace {

TEST(JudgeQuickly, GivesTheFullOraclesVerdictOnEitherSideOfABudget) {
  const Problem problem =
      validate(testing::softmax_case(DType::bf16, 4, 730, 730, 8, R"({"causal": true})"));
  const Contract strict = Contract::strict();
  Expectation full(problem);
  const double budget = full.allowances(strict).outputs.at("out").budget.back();
  const Shape last = {0, 3, 729, 7};
  struct Row {
    double share;
    Outcome outcome;
    const char* oracle;
  };
  for (const Row& row :
       {Row{0.5, Outcome::pass, "tiled f32"}, Row{0.9995, Outcome::pass, "tiled f64"},
        Row{1.0005, Outcome::fail, "tiled f64"}}) {
    const Tensor out = full.outputs().at("out").clone();
    out.set(last, out.at(last) + row.share * budget);
    Expectation quick(problem);
    const JudgeOptions options{.grading = Grading::off};
    const Judgement verdict =
        judge_quickly(quick, {{"out", out}}, strict, options, Figures::of_own_contract);
    EXPECT_EQ(verdict.outcome, row.outcome) << row.share;
    EXPECT_EQ(verdict.tightest_contract,
              judge(full, {{"out", out}}, strict, options).tightest_contract);
    EXPECT_EQ(quick.oracle(), row.oracle) << row.share;
  }
}

TEST(JudgeQuickly, GetsTheSameBudgetsForTwoContractsAtOnceAsInTurn) {
  const Contract strict = Contract::strict();
  const Contract eager = Contract::parse("eager");
  for (const char* params : {R"({"causal": true, "align": "bottom_right"})",
                             R"({"lse_sinks": false})", R"({"weight": "sigmoid"})"}) {
    Case given = testing::softmax_case(DType::f16, 3, 70, 41, 24, params);
    if (std::string_view(params).find("sinks") != std::string_view::npos) {
      given.inputs["sinks"] = testing::noise(DType::f32, {3}, 4);
    }
    Expectation at_once(validate(given), /*digits50_work=*/0);
    Expectation in_turn(validate(given), /*digits50_work=*/0);
    at_once.prepare(strict, eager);
    for (const Contract& contract : {strict, eager}) {
      for (const auto& [name, expected] : in_turn.allowances(contract).outputs) {
        const auto& got = at_once.allowances(contract).outputs.at(name);
        EXPECT_EQ(got.budget, expected.budget) << name << " with " << params;
        EXPECT_EQ(got.sigma, expected.sigma) << name << " with " << params;
        EXPECT_TRUE(same_bits(at_once.outputs().at(name), in_turn.outputs().at(name))) << name;
      }
    }
  }
}

// The answer at a scale that is off by a factor, in bf16. The scores spread widely. As a fused
// kernel does, it may fold a part of the scale into q, and round that.
struct ScaledResult {
  Problem problem;
  TensorMap got;

  ScaledResult(int64_t rows, double factor, double folded = 1) {
    Case given = testing::softmax_case(DType::bf16, 4, rows, rows, 16, R"({"causal": true})");
    given.inputs["q"] = testing::noise(DType::bf16, {1, 4, rows, 16}, 4, 3);
    problem = validate(given);
    Problem scaled = problem;
    std::vector<double> q = problem.input("q").values();
    std::ranges::transform(q, q.begin(), [&](double value) { return value * folded; });
    scaled.inputs["q"] = Tensor::from_values(DType::bf16, problem.input("q").shape(), q);
    const double scale = problem.params.real("scale") * factor / folded;
    scaled.params = scaled.params.with_real("scale", scale);
    got["out"] = Expectation(scaled).outputs().at("out").cast(DType::bf16);
  }

  Judgement quickly(const char* contract, Figures figures) const {
    Expectation expectation(problem);
    return judge_quickly(expectation, got, Contract::parse(contract), {}, figures);
  }
};

TEST(JudgeQuickly, LetsStrictStandInForALooserContractAndSaysSo) {
  const ScaledResult right(730, 1);
  const Judgement own = right.quickly("fused", Figures::of_own_contract);
  const Judgement any = right.quickly("fused", Figures::of_any_contract);
  EXPECT_EQ(any.outcome, Outcome::pass);
  EXPECT_EQ(any.tightest_contract, own.tightest_contract);
  EXPECT_EQ(any.scored_under, "strict");
  EXPECT_EQ(own.scored_under, std::nullopt);
  EXPECT_GT(any.scores[0].worst_share, own.scores[0].worst_share);
  for (const char* no_looser : {"strict", "strict,operand=f32"}) {
    EXPECT_EQ(right.quickly(no_looser, Figures::of_any_contract).scored_under, std::nullopt);
  }
}

TEST(JudgeQuickly, GivesTheFullOraclesVerdictWhicheverContractIsMet) {
  const std::pair<ScaledResult, const char*> results[] = {
      {{736, 1.001}, "strict"}, {{736, 1, 1.4427}, "fused"}, {{736, 1.05}, "none"}};
  for (const auto& [result, tightest] : results) {
    Expectation full(result.problem);
    const Judgement wanted = judge(full, result.got, Contract::fused());
    const Judgement verdict = result.quickly("fused", Figures::of_any_contract);
    EXPECT_EQ(verdict.outcome, wanted.outcome) << tightest;
    EXPECT_EQ(verdict.reason, wanted.reason);
    EXPECT_EQ(verdict.tightest_contract, wanted.tightest_contract);
    EXPECT_EQ(verdict.tightest_contract.value_or("none"), tightest);
  }
}

TEST(Floors, FitTheScaleThatTheFullOracleFits) {
  // The last panel of 744 rows is too narrow for floors, so its slopes are differences.
  for (const int64_t rows : {736, 744}) {
    const ScaledResult result(rows, 1.02);
    const std::vector<double> out = result.got.at("out").values();
    Expectation full(result.problem);
    Expectation quick(result.problem);
    ASSERT_TRUE(quick.take_floors());
    const auto wanted = find_scale_drifts(full, out, Contract::strict());
    const auto found = find_scale_drifts(quick, out, Contract::strict());
    ASSERT_EQ(wanted.size(), 4);
    ASSERT_EQ(found.size(), 4);
    for (size_t head = 0; head < 4; ++head) {
      EXPECT_NEAR(found[head].factor, wanted[head].factor, 1e-5);
    }
  }
}

}  // namespace
}  // namespace attncheck
