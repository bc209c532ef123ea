#include "judge/floors.h"

#include <gtest/gtest.h>

#include "core/testing.h"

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
    quick.allow_floors();
    const JudgeOptions options{.grading = Grading::off};
    const Judgement verdict = judge_quickly(quick, {{"out", out}}, strict, options);
    EXPECT_EQ(verdict.outcome, row.outcome) << row.share;
    EXPECT_EQ(verdict.tightest_contract,
              judge(full, {{"out", out}}, strict, options).tightest_contract);
    EXPECT_EQ(quick.oracle(), row.oracle) << row.share;
  }
}

}  // namespace
}  // namespace attncheck
