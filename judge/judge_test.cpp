#include "judge/judge.h"

#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>

#include "core/testing.h"
#include "judge/part.h"
#include "optimized/builtins.h"
#include "properties/checks/execution.h"
#include "properties/generators/fill.h"

namespace attncheck {
namespace {

using testing::softmax_case;

Tensor mapped(const Tensor& tensor, DType dtype, const std::function<double(double)>& function) {
  std::vector<double> values = tensor.values();
  std::ranges::transform(values, values.begin(), function);
  return Tensor::from_values(dtype, tensor.shape(), values);
}

Tensor rounded_answer(Expectation& expectation) {
  return expectation.outputs().at("out").cast(expectation.problem().storage);
}

Judgement judge_out(Expectation& expectation, const Tensor& out, const char* contract = "fused") {
  return judge(expectation, {{"out", out}}, Contract::parse(contract));
}

TEST(Judge, EveryBuiltInPassesTheOutsideVectorsUnderStrict) {
  for (const auto& file : testing::vector_files()) {
    Expectation expectation(validate(load_case(file)), 0);
    for (const ImplementationPtr& implementation : builtin_implementations()) {
      const Traits& traits = implementation->traits();
      if (!traits.unavailable && contains(traits.variants, expectation.problem().variant->name)) {
        const Execution run = execute(*implementation, expectation.problem());
        ASSERT_TRUE(run.done()) << file << run.result.message;
        const Judgement judgement = judge(expectation, run.outputs, Contract::strict());
        EXPECT_EQ(judgement.outcome, Outcome::pass)
            << file << implementation->name() << judgement.reason;
      }
    }
  }
}

TEST(Judge, FailsOnePercentOneNanAndOneElementJustPastItsBudget) {
  for (const auto& file : testing::vector_files()) {
    SCOPED_TRACE(file);
    const Case stored = load_case(file);
    if (find_variant(stored.variant).is_exact) {
      continue;
    }
    Expectation expectation(validate(stored), 0);
    const Tensor right = stored.expected.at("out");
    EXPECT_EQ(judge_out(expectation, right.cast(DType::f32)).outcome, Outcome::pass);

    const Tensor larger = mapped(right, DType::f32, [](double x) { return 1.01 * x; });
    if (!same_bits(larger, right.cast(DType::f32))) {
      EXPECT_EQ(judge_out(expectation, larger).outcome, Outcome::fail);
    }

    const std::vector<double>& budgets =
        expectation.allowances(Contract::fused()).outputs.at("out").budget;
    for (const int64_t position : {int64_t{0}, right.size() / 2, right.size() - 1}) {
      const Shape index = unravel(position, right.shape());
      const double exact = expectation.outputs().at("out").at(index);
      const auto with = [&](double value) {
        const Tensor moved = right.clone();
        moved.set(index, value);
        return judge(expectation, {{"out", moved}}, Contract::fused(), {Grading::off});
      };
      EXPECT_EQ(with(exact + 0.99 * budgets[position]).scores[0].over_budget, 0);
      EXPECT_EQ(with(exact + 1.01 * budgets[position]).outcome, Outcome::fail);
      EXPECT_EQ(with(NAN).outcome, Outcome::fail);
      EXPECT_EQ(with(NAN).scores[0].worst_index, index);
    }
  }
}

TEST(Judge, TheGradeCatchesKeysDroppedInsideTheBudget) {
  Case whole = softmax_case(DType::bf16, 1, 64, 32768, 32);
  Expectation expectation(validate(whole));
  whole.inputs["kv_len"] = Tensor::from_values(DType::i64, {1}, {{32768 - 256}});
  Expectation dropped(validate(whole));

  EXPECT_EQ(judge_out(expectation, rounded_answer(expectation)).outcome, Outcome::pass);
  const Judgement judgement = judge_out(expectation, rounded_answer(dropped));
  EXPECT_EQ(judgement.outcome, Outcome::fail);
  EXPECT_LT(judgement.scores[0].worst_share, 1);
}

TEST(Judge, TheBiasCatchesATruncatedOutput) {
  Expectation expectation(validate(softmax_case(DType::bf16, 4, 128, 64, 16)));
  const Tensor truncated = mapped(expectation.outputs().at("out"), DType::bf16, [](double x) {
    return std::trunc(x / ulp_of(DType::bf16, x)) * ulp_of(DType::bf16, x);
  });
  EXPECT_TRUE(testing::mentions(judge_out(expectation, truncated, "strict").reason, "truncated"));
}

TEST(Judge, AHighGradeOnRepetitiveInputsIsNeitherPassNorFailure) {
  const Case flat = softmax_case(DType::bf16, 8, 64, 4096, 8);
  flat.inputs.at("k").fill(0.5);
  Expectation expectation(validate(flat));
  const Tensor off =
      mapped(expectation.outputs().at("out"), DType::bf16, [](double x) { return 1.05 * x; });
  EXPECT_EQ(judge_out(expectation, off).outcome, Outcome::suspect);
}

TEST(Judge, NamesTheTightestContractMet) {
  Case peaked = softmax_case(DType::bf16, 2, 64, 64, 24, R"({"scale": 0.9})");
  Expectation expectation(validate(peaked));
  peaked.inputs["q"] = mapped(peaked.inputs["q"], DType::bf16, [](double q) { return 0.9 * q; });
  peaked.params = Params::parse(R"({"scale": 1})");
  Expectation prescaled(validate(peaked));

  EXPECT_EQ(judge_out(expectation, rounded_answer(expectation)).tightest_contract, "strict");
  const Judgement judgement = judge_out(expectation, rounded_answer(prescaled), "strict");
  EXPECT_EQ(judgement.outcome, Outcome::fail);
  EXPECT_EQ(judgement.tightest_contract, "fused");
}

TEST(Judge, AWideBudgetIsNeverAPass) {
  // With this bias, f32 scores have no bits left for q·k.
  Case drowned = softmax_case(DType::f32, 1, 4, 4, 4);
  drowned.inputs["bias"] = Tensor::from_values(DType::f32, {1}, {{-FLT_MAX}});
  Expectation expectation(validate(drowned));
  EXPECT_EQ(judge_out(expectation, rounded_answer(expectation)).outcome, Outcome::uninformative);
}

TEST(Judge, TheMostNegativeBiasOnSomeKeysCostsNoSharpness) {
  for (const DType dtype : {DType::f32, DType::f64}) {
    Case masked = softmax_case(dtype, 1, 4, 3, 4);
    masked.inputs["bias"] = Tensor::from_values(dtype, {3}, {{0, -format_of(dtype).largest, 0}});
    Expectation expectation(validate(masked));
    const Tensor off =
        mapped(rounded_answer(expectation), dtype, [](double x) { return 1.001 * x; });
    EXPECT_EQ(judge_out(expectation, rounded_answer(expectation)).outcome, Outcome::pass);
    EXPECT_GT(judge_out(expectation, off).scores[0].worst_share, 1);
  }
}

TEST(Judge, AnOverflowThatTheContractAllowsIsOutOfRange) {
  const Case loud = softmax_case(DType::f16, 1, 4, 4, 4);
  loud.inputs.at("q").fill(300);
  loud.inputs.at("k").fill(300);
  Expectation expectation(validate(loud));
  const Tensor nans = mapped(rounded_answer(expectation), DType::f16, [](double) { return NAN; });
  EXPECT_EQ(judge_out(expectation, nans, "eager").outcome, Outcome::out_of_range);
  EXPECT_EQ(judge_out(expectation, nans, "strict").outcome, Outcome::fail);
}

TEST(Judge, EitherBranchIsRightWithinRoundingOfAGuard) {
  const auto outcome = [](double key, double out) {
    const auto one = [](double x) { return Tensor::from_values(DType::f32, {1, 1, 1, 1}, {{x}}); };
    Expectation expectation(validate({"linear",
                                      Params::parse(R"({"feature_map": "identity"})"),
                                      {{"q", one(1)}, {"k", one(key)}, {"v", one(3)}}}));
    return judge_out(expectation, one(out)).outcome;
  };
  EXPECT_EQ(outcome(1e-10, 0), Outcome::pass);
  EXPECT_EQ(outcome(1e-10, 3), Outcome::pass);
  EXPECT_EQ(outcome(1e-10, 1.5), Outcome::fail);
  EXPECT_EQ(outcome(1.01e-10, 0), Outcome::fail);
  EXPECT_EQ(outcome(0.99e-10, 3), Outcome::fail);
}

TEST(Judge, TheDeltaRulesBudgetStaysNarrowOverALongSequence) {
  const Shape tokens = {1, 1, 2000};
  const Shape shape = {1, 1, 2000, 16};
  const Case given{"gated_delta",
                   {},
                   {{"q", testing::noise(DType::bf16, shape, 1)},
                    {"k", testing::noise(DType::bf16, shape, 2, 0.25)},
                    {"v", testing::noise(DType::bf16, shape, 3)},
                    {"beta", testing::noise(DType::bf16, tokens, 4)}}};
  given.inputs.at("beta").fill(0.75);
  Expectation expectation(validate(given), 0);
  const Tensor out = rounded_answer(expectation);
  EXPECT_EQ(judge_out(expectation, out).outcome, Outcome::pass);

  const Tensor last_row = out.select(2, 1999);
  last_row.copy_from(mapped(last_row, DType::bf16, [](double x) { return 1.25 * x; }));
  EXPECT_EQ(judge_out(expectation, out).outcome, Outcome::fail);
}

TEST(Judge, GivesNoVerdictWhereAChunkwiseDeltaRuleMayDiverge) {
  const auto outcome = [](DType dtype) {
    const auto filled = [&](const Shape& shape, double value) {
      return make_tensor(dtype, shape, 0, constant(value));
    };
    const Tensor unit = filled({1, 1, 500, 4}, 0.5);
    const Case given{"gated_delta",
                     {},
                     {{"q", unit}, {"k", unit}, {"v", unit}, {"beta", filled({1, 1, 500}, 1.9)}}};
    Expectation expectation(validate(given), 0);
    return judge_out(expectation, rounded_answer(expectation)).outcome;
  };
  EXPECT_EQ(outcome(DType::bf16), Outcome::uninformative);
  EXPECT_EQ(outcome(DType::f32), Outcome::pass);
}

TEST(Judge, APartIsJudgedAloneAndKeepsTheWholeCasesIndices) {
  for (const char* name : {"softmax-everything", "linear-carry", "softmax-packed",
                           "gated-delta-grouped", "gated-delta-packed"}) {
    const Case stored = testing::load_vector(name);
    const Tensor out = stored.expected.at("out").cast(DType::f32);
    const Shape wrong = {out.dim(0) - 1, 2, 5, 0};
    out.set(wrong, 100);
    const auto judged = [&](const Part& part) {
      Expectation expectation(oracle_part(validate(stored), part), 0);
      return judge(expectation, result_part(expectation.problem(), {{"out", out}}),
                   Contract::strict(), {.rows = part.rows});
    };
    EXPECT_EQ(judged({Range{1, 5}, Range{1, 3}}).outcome, Outcome::pass) << name;
    EXPECT_EQ(judged({std::nullopt, Range{0, 2}}).outcome, Outcome::pass) << name;
    EXPECT_EQ(judged({Range{4, 7}, Range{2, 3}}).scores[0].worst_index, wrong) << name;
  }
}

}  // namespace
}  // namespace attncheck
