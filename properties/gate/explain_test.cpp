#include "properties/gate/explain.h"

#include <gtest/gtest.h>

#include <fstream>

#include "core/testing.h"
#include "properties/gate/counterexample.h"
#include "properties/gate/shrink.h"
#include "reports/views.h"
#include "selftest/advice_check.h"
#include "selftest/selftest.h"

namespace attncheck {
namespace {

using testing::mentions;

Generated long_case(const Limits& limits, int64_t queries, int64_t keys) {
  Recipe recipe{.variant = "softmax", .property = "agreement"};
  recipe.size = Size::medium;
  recipe.probe.preferred = {{"lengths differ", true}, {"cu_seqlens", false}};
  recipe = generate_first_fit(recipe, limits).recipe;
  const Dims wanted = {{"B", 2}, {"Hq", 32}, {"Hkv", 8}, {"D", 2}, {"Lq", queries}, {"Lk", keys}};
  for (auto& [name, value] : recipe.choices) {
    value = wanted.contains(name) ? wanted.at(name) : name == "lengths differ" ? 1 : 0;
  }
  return generate(recipe, limits);
}

Candidate named_kernel(const std::string& name) {
  return {find_selftest_kernel(name), Contract::fused()};
}

GateOptions few_softmax_cases(DType dtype) {
  return {.variants = {"softmax"},
          .properties = {"agreement"},
          .dtypes = {dtype},
          .dims = DimRules::parse({"Lq=1..80", "Lk=1..80", "Hq=1..4", "D=1..64", "B=1..2"}),
          .cases = 30};
}

TEST(Shrink, FindsAThresholdDropsHeadsFirstAndTriesNothingLarger) {
  const Limits limits;
  const Generated original = long_case(limits, 24, 8000);
  ASSERT_EQ(original.problem.dim("Lk"), 8000);
  ASSERT_EQ(original.problem.dim("Hq"), 32);
  int64_t runs = 0;
  const auto fails = [&](const Generated& smaller) {
    ++runs;
    EXPECT_LE(smaller.problem.dim("Lq"), 24);
    EXPECT_LE(smaller.problem.dim("B") * smaller.problem.dim("Hq"), 1);
    return smaller.problem.dim("Lk") > 4400 && smaller.problem.output_specs[0].shape[2] > 0 &&
           smaller.problem.dim("B") > 0;
  };
  const Generated smallest = shrink(original, limits, fails, [] { return true; });
  EXPECT_EQ(smallest.problem.dim("Lk"), 4401);
  EXPECT_EQ(smallest.problem.dim("Lq"), 1);
  EXPECT_LT(runs, 150);
}

TEST(Explain, AFolderThatCannotBeMadeCostsOnlyAWarning) {
  const testing::ScratchFolder folder;
  std::ofstream(folder.path() / "failures") << "a file";
  GateOptions options = few_softmax_cases(DType::f32);
  options.failure_folder = folder.path() / "failures";
  Report report{.gate = run_gate({named_kernel("always-top-left")}, options)};
  decide(report, options, {});
  EXPECT_EQ(report.verdict, Verdict::fail);
  EXPECT_EQ(report.gate->failures.at(0).replay, "");
  EXPECT_TRUE(mentions(to_terminal_text(report), "warning: the case was not saved"));
}

TEST(Explain, AHiddenNanFindingTakesOneLine) {
  Report report{.gate = GateSummary()};
  const auto lines = [&] { return std::ranges::count(to_terminal_text(report), '\n'); };
  const int64_t without = lines();
  report.gate->failures = {{.fails_gate = false, .property = "hidden-nan", .message = "NaN"}};
  EXPECT_EQ(lines(), without + 2);  // with an empty one
  report.gate->failures[0].fails_gate = true;
  EXPECT_GT(lines(), without + 2);
}

TEST(Explain, TheGatePassesUnderTheContractThatItAdvises) {
  GateOptions options = few_softmax_cases(DType::bf16);
  // An eager kernel stays inside the fused budgets on most small cases.
  options.cases = 60;
  Candidate kernel = named_kernel("eager");
  const auto advised = run_gate({kernel}, options).failures.at(0).advised_contract;
  ASSERT_TRUE(advised);
  kernel.contract = Contract::parse(*advised);
  EXPECT_TRUE(run_gate({kernel}, options).failures.empty()) << *advised;
}

// What the gate says of a kernel that keeps only so many fraction bits of k and v.
std::string diagnosis_of_coarse_cache(int bits) {
  const Kernel coarse = [=](const Problem& problem, const TensorMap& outputs) {
    Problem rounded = problem;
    for (const char* name : {"k", "v"}) {
      std::vector<double> values = problem.input(name).values();
      for (double& x : values) {
        const double step = std::isnormal(x) ? std::ldexp(1, std::ilogb(x) - bits) : 1;
        x = std::nearbyint(x / step) * step;
      }
      rounded.inputs[name] =
          Tensor::from_values(problem.storage, problem.input(name).shape(), values);
    }
    find_selftest_kernel("plain")->run(rounded, outputs);
  };
  const Candidate kernel{make_implementation({.name = "fp8"}, {{"softmax", coarse}}),
                         Contract::fused()};
  const GateSummary gate = run_gate({kernel}, few_softmax_cases(DType::bf16));
  EXPECT_FALSE(gate.failures.empty());
  std::string text;
  for (const Failure& failure : gate.failures) {
    text += join(failure.diagnosis);
  }
  return text;
}

TEST(Explain, ACoarseCacheIsAdvisedOnlyTheTypeThatItHas) {
  EXPECT_TRUE(mentions(diagnosis_of_coarse_cache(3), "k=e4m3"));
  EXPECT_FALSE(mentions(diagnosis_of_coarse_cache(1), "--precision"));
}

TEST(Explain, TheSelfTestNoticesAdviceThatHidesAFault) {
  const GateOptions options = few_softmax_cases(DType::f32);
  const Candidate kernel = named_kernel("tf32-operands");
  const GateSummary gate = run_gate({kernel}, options);
  FaultyKernel fault{.name = "a bug", .kind = "geometry", .variant = "softmax"};
  EXPECT_EQ(advice_that_hides(fault, kernel, gate, options), "tf32");
  fault.kind = "precision";
  EXPECT_EQ(advice_that_hides(fault, kernel, gate, options), std::nullopt);
}

}  // namespace
}  // namespace attncheck
