#include <gtest/gtest.h>

#include "core/testing.h"
#include "optimized/builtins.h"
#include "properties/checks/execution.h"
#include "properties/gate/gate.h"
#include "properties/gate/schedule.h"
#include "reference/evaluate.h"
#include "selftest/selftest.h"

namespace attncheck {
namespace {

// Σ (out(x + step) − out(x − step))·grad_out / 2·step, for one element of one input.
double central_difference(const Problem& problem, const std::string& input, const Shape& index) {
  // The answers come back in f64, which leaves 2^-33 of rounding beside a curvature term of 2^-40.
  constexpr double kStep = 0x1p-20;
  const std::vector<double> weights = problem.input(kGradOut).values();
  double slope = 0;
  for (const double step : {kStep, -kStep}) {
    Problem moved = problem.forward();
    const Tensor& tensor = moved.inputs[input] = problem.input(input).cast(DType::f64).clone();
    tensor.set(index, tensor.at(index) + step);
    const std::vector<double> out = reference::evaluate_digits50(moved).at("out").values();
    for (size_t i = 0; i < out.size(); ++i) {
      slope += weights[i] * out[i] / (2 * step);
    }
  }
  return slope;
}

TEST(GradientOracle, MatchesCentralDifferencesAtFiftyDigits) {
  for (const std::string& variant : variant_names()) {
    if (find_variant(variant).is_exact) {
      continue;
    }
    int64_t not_zero = 0;
    for (uint64_t seed = 0; seed < 6; ++seed) {
      const Recipe recipe{
          .variant = variant, .property = kGradients, .seed = seed, .gradients = true};
      const Problem problem = generate_first_fit(recipe, {}).problem;
      for (const auto& [name, gradient] : reference::differentiate_digits50(problem)) {
        if (gradient.size() == 0) {
          continue;
        }
        const Shape index =
            unravel(static_cast<int64_t>(mix(seed, name) % gradient.size()), gradient.shape());
        const double slope =
            central_difference(problem, std::string(differentiated_by(name)), index);
        EXPECT_NEAR(gradient.at(index), slope, 1e-7 * (1 + std::abs(slope)))
            << variant << " " << name << " " << seed;
        not_zero += std::abs(slope) > 1e-3 ? 1 : 0;
      }
    }
    EXPECT_GT(not_zero, 2) << variant;
  }
}

TEST(BackwardPasses, MeetStrictOnTheOutsideVectors) {
  int judged = 0;
  for (const auto& file : testing::vector_files("gradient_vectors")) {
    Expectation expectation(with_types(validate(load_case(file)), {DType::f32}));
    for (const ImplementationPtr& builtin : builtin_implementations()) {
      const Execution execution = execute(*builtin, expectation.problem());
      if (execution.done()) {
        const Judgement judgement = judge(expectation, execution.outputs, Contract::strict());
        EXPECT_EQ(judgement.outcome, Outcome::pass)
            << builtin->name() << " " << file << judgement.reason;
        ++judged;
      }
    }
  }
  // Four vectors of softmax and linear, on loop, simd and cuda-host.
  EXPECT_GE(judged, 12);
}

TEST(GradientJudge, FailsEachOutsideVectorWithOneGradientOnePercentLarger) {
  for (const auto& file : testing::vector_files("gradient_vectors")) {
    Expectation expectation(with_types(validate(load_case(file)), {DType::f32}));
    TensorMap outputs = expectation.outputs();
    EXPECT_EQ(judge(expectation, outputs, Contract::strict()).outcome, Outcome::pass) << file;
    Tensor& gradient = outputs.at(gradient_of(expectation.problem().input_specs[0].name));
    std::vector<double> values = gradient.values();
    std::ranges::transform(values, values.begin(), [](double x) { return 1.01 * x; });
    gradient = Tensor::from_values(DType::f64, gradient.shape(), values);
    EXPECT_EQ(judge(expectation, outputs, Contract::strict()).outcome, Outcome::fail) << file;
    const TensorMap forward_only = {{"out", outputs.at("out")}};
    EXPECT_EQ(judge(expectation, forward_only, Contract::strict()).outcome, Outcome::uninformative);
  }
}

Failure first_failure(const char* fault, const char* property) {
  const Candidate candidate{find_selftest_kernel(fault), Contract::fused()};
  const GateOptions options{.properties = {property}, .dtypes = {DType::f32}, .cases = 120};
  return run_gate({candidate}, options).failures.at(0);
}

TEST(GradientGate, ExplainsABackwardPassThatIgnoresCausal) {
  const Failure failure = first_failure("linear-backward-ignores-causal", kGradients);
  EXPECT_TRUE(testing::mentions(join(failure.diagnosis), "the gradients match causal=false"));
}

TEST(GradientGate, SaysWhichHiddenKeyTheBackwardPassSees) {
  const Failure failure = first_failure("softmax-backward-ignores-causal", kGradients);
  EXPECT_TRUE(testing::mentions(failure.diagnosis.at(0), "in the backward pass, query 0"));
  EXPECT_TRUE(testing::mentions(failure.diagnosis.at(0), "which causal=true hides"));
}

TEST(GradientGate, NamesTheGradientThatLacksItsScale) {
  const Failure failure = first_failure("softmax-backward-grad-k-unscaled", kGradients);
  EXPECT_TRUE(testing::mentions(join(failure.diagnosis), "grad.k is the right one times"));
}

TEST(GradientGate, FindsAGradientThatReachesTheFuture) {
  const Failure failure = first_failure("linear-backward-ignores-causal", "hidden-gradients");
  EXPECT_TRUE(testing::mentions(failure.smallest, "L=2"));
}

TEST(GradientGate, FindsGradientsThatAreNotLinearInGradOut) {
  const Kernel clipping = [](const Problem& problem, const TensorMap& outputs) {
    reference::reference_implementation()->run(problem, outputs);
    std::vector<double> values = outputs.at("grad.x").values();
    std::ranges::transform(values, values.begin(), [](double x) { return std::min(x, 1.0); });
    outputs.at("grad.x").assign(values);
  };
  const auto kernel =
      make_implementation({.name = "clipping"}, {{"rope", clipping}}, {{"rope", clipping}});
  const GateOptions options{
      .properties = {"gradient-linearity"}, .dtypes = {DType::f32}, .cases = 16};
  EXPECT_FALSE(run_gate({{kernel, Contract::fused()}}, options).failures.empty());
}

}  // namespace
}  // namespace attncheck
