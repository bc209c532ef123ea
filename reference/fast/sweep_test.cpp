// The sweep's quick forms against the one that is all in f64.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/testing.h"
#include "reference/budgets/budgets.h"

namespace attncheck::reference {
namespace {

// Together its heads have enough scores for bounds in f32, and one alone has not.
constexpr int64_t kSweptHeads = 4;
constexpr int64_t kSweptRows = 730;
constexpr int64_t kSweptChannels = 11;

Case swept_case(DType dtype, const char* params, double query_size = 1) {
  Case made =
      testing::softmax_case(dtype, kSweptHeads, kSweptRows, kSweptRows, kSweptChannels, params);
  made.inputs["q"] = testing::noise(dtype, made.inputs.at("q").shape(), 4, query_size);
  return made;
}

// The first heads or queries.
Problem first_along(const Problem& problem, const std::string& dim, int64_t count) {
  Case part = problem.to_case();
  for (auto& [name, tensor] : part.inputs) {
    if (dim == "Lq" && name == "q") {
      tensor = tensor.slice(2, 0, count);
    } else if (dim == "Hq" && name != "mask" && name != "bias") {
      tensor = tensor.slice(tensor.rank() == 1 ? 0 : 1, 0, count);
    }
  }
  return validate(part);
}

struct Ratios {
  double least = INFINITY;
  double most = 0;

  void add(double quick, double wide) {
    least = std::min(least, quick == wide ? 1 : quick / wide);
    most = std::max(most, quick == wide ? 1 : quick / wide);
  }
  double gap() const { return std::max(1 - least, most - 1); }
};

struct SweepGaps {
  Ratios budgets;
  Ratios sigmas;
  double answers = 0;  // as a share of the budget
  double reach = 0;    // how far from the answer a result can pass, as the same
  bool is_floor = false;
};

// Of the first head.
SweepGaps sweep_gaps(const Case& judged, const char* contract, const char* output,
                     decltype(softmax_budget)* sweep = softmax_budget) {
  const Problem problem = validate(judged);
  const Precision precision = Contract::parse(contract).for_storage(problem.storage);
  const ClosedForm quick = sweep(problem, precision);
  const ClosedForm wide = softmax_budget(first_along(problem, "Hq", 1), precision);
  const Allowance& ours = quick.allowances.outputs.at(output);
  const Allowance& theirs = wide.allowances.outputs.at(output);
  const std::vector<double> answers = quick.values.at(output).values();
  const std::vector<double> truth = wide.values.at(output).values();
  SweepGaps gaps{.is_floor = quick.is_floor};
  for (size_t i = 0; i < truth.size(); ++i) {
    gaps.budgets.add(ours.budget[i], theirs.budget[i]);
    gaps.sigmas.add(std::sqrt(ours.sigma[i]), std::sqrt(theirs.sigma[i]));
    const double off = answers[i] == truth[i] ? 0 : std::abs(answers[i] - truth[i]);
    gaps.answers = std::max(gaps.answers, off / theirs.budget[i]);
    gaps.reach = std::max(gaps.reach, (off + ours.budget[i]) / theirs.budget[i]);
  }
  return gaps;
}

void expect_same_bounds(const Case& judged, const char* contract, bool is_narrow = true) {
  for (const char* output : {"out", "lse"}) {
    SCOPED_TRACE(judged.params.describe() + " " + contract + " " + output);
    const SweepGaps gaps = sweep_gaps(judged, contract, output);
    EXPECT_EQ(gaps.budgets.gap() > 1e-10, is_narrow);
    // Half of the oracle's share of a budget.
    EXPECT_LT(gaps.budgets.gap(), 0x1p-11);
    EXPECT_LT(gaps.sigmas.gap(), 0x1p-11);
    EXPECT_LT(gaps.answers, 1e-6);
  }
}

void on_every_target(const std::function<void()>& test) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    if ((target & (HWY_SSSE3 | HWY_SSE4)) != 0) {
      continue;  // They run the portable code.
    }
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target | HWY_STATIC_TARGET);
    test();
  }
  hwy::SetSupportedTargetsForTest(0);
}

Case with_sinks(DType dtype, const char* params) {
  Case sunk = swept_case(dtype, params, 2);
  sunk.inputs["sinks"] = testing::noise(DType::f32, {kSweptHeads}, 7, 8);
  return sunk;
}

Case capped_and_masked() {
  Case shifted = swept_case(DType::bf16, R"({"causal": true, "softcap": 3})", 4);
  shifted.inputs["alibi_slopes"] = testing::noise(DType::f32, {kSweptHeads}, 8, 0.01);
  shifted.inputs["mask"] =
      testing::noise(DType::f32, {kSweptRows, kSweptRows}, 6, 1e-45).cast(DType::boolean);
  return shifted;
}

// Each channel has one key, whose weight is mostly far below what f32 holds.
Case faint_readout() {
  Case readout = swept_case(DType::bf16, "{}", 60);
  const Tensor& v = readout.inputs.at("v");
  v.fill(0);
  for (int64_t c = 0; c < kSweptChannels; ++c) {
    v.set({0, 0, c, c}, 1);
  }
  return readout;
}

// All scores of a row share a large part, as they do where a model's keys have a bias.
Case with_large_scores() {
  const Case given = swept_case(DType::bf16, R"({"causal": true})", 2);
  given.inputs.at("q").select(3, 0).fill(30);
  given.inputs.at("k").select(3, 0).fill(70);
  return given;
}

TEST(NarrowSweep, MatchesTheWideOneOnEveryTarget) {
  const Case plain = swept_case(DType::bf16, R"({"causal": true})", 3);
  on_every_target([&] { expect_same_bounds(plain, "strict"); });
}

TEST(NarrowSweep, MatchesTheWideOneUnderEachOptionAndContract) {
  expect_same_bounds(with_sinks(DType::f16, R"({"causal": true, "window_left": 200})"), "fused");
  expect_same_bounds(capped_and_masked(), "eager");
  expect_same_bounds(swept_case(DType::f32, R"({"causal": true})"), "tf32");
  // Scores whose errors pass 1, and weights too small for f32.
  expect_same_bounds(swept_case(DType::bf16, R"({"causal": true})", 60), "fused");
}

TEST(NarrowSweep, GivesWayWhereFaintWeightsDecideABudget) {
  expect_same_bounds(faint_readout(), "strict", /*is_narrow=*/false);
}

void expect_floors(const Case& judged) {
  for (const char* output : {"out", "lse"}) {
    SCOPED_TRACE(judged.params.describe() + " " + output);
    const SweepGaps gaps = sweep_gaps(judged, "strict", output, softmax_floor);
    EXPECT_TRUE(gaps.is_floor);
    // Short rows have no floors, only the noise of f32.
    EXPECT_LT(gaps.reach, 1 + 0x1p-13);
    EXPECT_LT(gaps.sigmas.most, 1 + 0x1p-10);
    EXPECT_LT(gaps.budgets.least, 0.999);
    // On peaked rows, most of lse's budget is for the scores, and floors keep a small part of that.
    EXPECT_GT(gaps.budgets.least, output == std::string("lse") ? 0.15 : 0.5);
    EXPECT_GT(gaps.sigmas.least, 0.5);
  }
}

TEST(Floors, LetNothingPassThatBudgetsFailAndAreCloseToThemOnEveryTarget) {
  const Case plain = swept_case(DType::bf16, R"({"causal": true})", 2);
  on_every_target([&] { expect_floors(plain); });
}

TEST(Floors, DoSoUnderEachOption) {
  expect_floors(swept_case(DType::f16, R"({"causal": true})", 2));
  expect_floors(swept_case(DType::bf16, "{}", 40));
  expect_floors(with_sinks(DType::f16, R"({"causal": true, "window_left": 300})"));
  expect_floors(capped_and_masked());
  expect_floors(with_large_scores());

  Case padded = swept_case(DType::bf16, "{}");
  padded.inputs["bias"] = Tensor::zeros(DType::f32, {kSweptRows, kSweptRows});
  padded.inputs.at("bias").slice(1, 0, 70).fill(-3e38);
  padded.inputs.at("bias").select(0, 40).fill(-INFINITY);
  padded.inputs.at("bias").select(0, 100).fill(-3e38);
  expect_floors(padded);
}

TEST(Floors, AreNotTakenWhereTheScoresErrorsOrFaintWeightsCount) {
  for (const Case& given : {swept_case(DType::bf16, R"({"causal": true})", 3000),
                            swept_case(DType::f32, R"({"causal": true})")}) {
    EXPECT_FALSE(sweep_gaps(given, "strict", "out", softmax_floor).is_floor);
  }
  EXPECT_LT(sweep_gaps(faint_readout(), "strict", "out", softmax_floor).budgets.gap(), 1e-10);
}

TEST(Floors, ComeWithTheSlopesOfTheAnswersByTheScale) {
  for (const Case& given : {with_large_scores(), capped_and_masked(),
                            with_sinks(DType::bf16, R"({"window_left": 600})")}) {
    const Problem problem = validate(given);
    const ClosedForm floors = softmax_floor(problem, Contract::strict().for_storage(DType::bf16));
    const Range rows = rows_fitted_for_scale(problem);
    const auto answers = [&](double factor) {
      Problem nudged = problem;
      nudged.params = nudged.params.with_real("scale", problem.params.real("scale") * factor);
      return softmax_answers(nudged).at("out").slice(2, rows.begin, rows.end).values();
    };
    constexpr double kStep = 1e-6;
    std::vector<double> differences = answers(1 + kStep);
    std::ranges::transform(differences, answers(1), differences.begin(),
                           [](double after, double before) { return (after - before) / kStep; });
    const std::vector<double>& slopes = floors.allowances.outputs.at("out").scale_slopes;
    const Shape shape = {std::ssize(slopes)};
    EXPECT_TRUE(testing::matches(Tensor::from_values(DType::f64, shape, slopes),
                                 Tensor::from_values(DType::f64, shape, differences), 1e-3));
  }
}

TEST(SoftmaxAnswers, AreThoseThatComeWithTheBudgets) {
  Case given = testing::softmax_case(DType::bf16, 2, 70, 150, 19,
                                     R"({"causal": true, "align": "top_left", "softcap": 2})");
  given.inputs["sinks"] = testing::noise(DType::f32, {2}, 7);
  given.inputs["bias"] = testing::noise(DType::f32, {70, 150}, 5);
  given.inputs.at("bias").select(0, 40).fill(-1e30);
  const Problem problem = validate(given);
  const TensorMap answers = softmax_answers(problem);
  const ClosedForm whole = softmax_budget(problem, Contract::strict().for_storage(DType::bf16));
  for (const char* output : {"out", "lse"}) {
    EXPECT_TRUE(testing::matches(answers.at(output), whole.values.at(output), 1e-13)) << output;
  }
}

TEST(FewQueries, GetWhatTheyGetInAFullPanel) {
  const Problem problem =
      validate(testing::softmax_case(DType::f16, 1, 32, 150, 19, R"({"softcap": 2})"));
  const Precision precision = Contract::parse("eager").for_storage(DType::f16);
  const ClosedForm full = softmax_budget(problem, precision);
  for (const int64_t count : {1, 3, 4}) {
    const ClosedForm few = softmax_budget(first_along(problem, "Lq", count), precision);
    const Allowance& ours = few.allowances.outputs.at("out");
    const Allowance& theirs = full.allowances.outputs.at("out");
    ASSERT_EQ(std::ssize(ours.budget), count * 19);
    Ratios ratios;
    for (size_t i = 0; i < ours.budget.size(); ++i) {
      ratios.add(ours.budget[i], theirs.budget[i]);
      ratios.add(ours.sigma[i], theirs.sigma[i]);
    }
    EXPECT_LT(ratios.gap(), 1e-12);
    EXPECT_TRUE(
        testing::matches(few.values.at("out"), full.values.at("out").slice(2, 0, count), 1e-13));
  }
}

}  // namespace
}  // namespace attncheck::reference
