// The contracts of kernels that quantize inside: what they let through, and when they are advised.
#include <gtest/gtest.h>

#include <algorithm>

#include "core/stored/requests.h"
#include "core/testing.h"
#include "properties/diagnosis/testing.h"
#include "properties/gate/gate.h"

namespace attncheck {
namespace {

using testing::mentions;
using testing::outputs_of;
using testing::refused;
using testing::softmax_case;

Outcome outcome_under(const std::string& contract, const Case& given, const TensorMap& outputs) {
  Expectation expectation(validate(given), 0);
  return judge(expectation, outputs, Contract::parse(contract)).outcome;
}

// Empty if there is none.
std::string advice_for(const Case& given, const TensorMap& outputs, const std::string& claimed) {
  const Witness witness{validate(given), outputs};
  const Contract contract = Contract::parse(claimed);
  EXPECT_EQ(JudgedResult(witness).under(contract).outcome, Outcome::fail);
  return diagnose({witness}, contract, Deadline::max()).advised_contract.value_or("");
}

GateSummary gate_on(const std::string& kernel, GateOptions options, bool exact_cases_only) {
  const ImplementationPtr implementation = find_selftest_kernel(kernel);
  options.variants = {"softmax"};
  options.dtypes = {DType::bf16};
  options.stop_at_first_failure = true;
  options.explains = [](const Candidate&) { return false; };
  return run_gate({{.implementation = implementation,
                    .contract = implementation->traits().contract,
                    .quantizers_cases_only = exact_cases_only}},
                  options);
}

bool fails(const GateSummary& gate) {
  return std::ranges::any_of(gate.failures, &Failure::fails_gate);
}

TEST(QuantizingContracts, HaveOneShortestName) {
  const auto shortest = [](const char* text) {
    return Contract::strict().with(Contract::parse(text).quantization()).name();
  };
  EXPECT_EQ(shortest("q=e4m3,k=e4m3,v=e4m3,weights=e4m3"), "strict,fp8,sums=f32");
  EXPECT_EQ(shortest("sums=flushed,fp8"), "strict,fp8,sums=flushed");
  EXPECT_EQ(shortest("eager,int8,block=tensor,unsmoothed"), "strict,int8,block=tensor,unsmoothed");
  EXPECT_EQ(shortest("prescale=1,weights=e4m3"), "strict,weights=e4m3,prescale=1");
}

TEST(QuantizingContracts, RefuseWhatMeansNothing) {
  const std::pair<const char*, const char*> mistakes[] = {
      {"prescale=1", "without fp8 weights"},   {"fp8,prescale=512", "from 1 to 448"},
      {"fp8,unsmoothed", "without int8 keys"}, {"int8,block=0", "above 0"},
      {"v=int8", "takes f16, e4m3, e5m2"},     {"fp8,sums=short", "flushed, unflushed"},
      {"fp8,weight=e4m3", "weights"},          {"pf8", "fp8"}};
  for (const auto& [text, cause] : mistakes) {
    EXPECT_TRUE(refused([&] { Contract::parse(text); }, cause)) << text;
  }
}

TEST(QuantizingContracts, EachControlIsAdvisedItsOwnRoundingsAndNoMore) {
  const std::pair<const char*, const char*> controls[] = {
      {"fp8-weights-undeclared", "fused,weights=e4m3"},
      {"fp8-weights", "fused,weights=e4m3,normalized-weights"},
      {"fp8-flushed", "fused,fp8,sums=f32"},
      {"int8-fp8", "fused,q=int8,k=int8,v=e4m3,weights=e4m3"},
      {"q8-query", "fused,q=q8_0"}};
  const Case given = softmax_case(DType::f16, 2, 48, 200, 32);
  for (const auto& [kernel, advised] : controls) {
    EXPECT_EQ(advice_for(given, outputs_of(kernel, given), "fused"), advised) << kernel;
  }
}

TEST(QuantizingContracts, AreNotAdvisedForErrorsThatOnlyFitInside) {
  const Case given = softmax_case(DType::f16, 2, 48, 200, 32);
  // Each weight is off by up to 4%, as in e4m3, but follows no grid.
  Case noisy = given;
  noisy.inputs["bias"] = testing::noise(DType::f16, {1, 2, 48, 200}, 7, 0.023);
  const TensorMap outputs = {{"out", testing::right_out(noisy)}};
  EXPECT_EQ(outcome_under("weights=e4m3", given, outputs), Outcome::pass);
  EXPECT_FALSE(mentions(advice_for(given, outputs, "fused"), "e4m3"));
}

TEST(QuantizingContracts, AreNotAdvisedForAQuantizingKernelWithABug) {
  const Case given = softmax_case(DType::bf16, 2, 48, 200, 32, R"({"softcap": 5})");
  for (const char* claimed : {"fused", "fp8"}) {
    EXPECT_EQ(advice_for(given, outputs_of("fp8-descale-after-softcap", given), claimed), "");
  }
}

TEST(QuantizingContracts, NameAMissingPrescale) {
  const GateSummary gate = gate_on("fp8-no-prescale", {}, /*exact_cases_only=*/true);
  ASSERT_TRUE(fails(gate));
  EXPECT_EQ(gate.failures[0].advised_contract.value_or(""), "fp8,prescale=1");
}

TEST(QuantizingContracts, JudgeAPartWithTheScalesOfTheWhole) {
  // The loud row sets the scale of its block, and lies outside the part.
  Case given = softmax_case(DType::f16, 2, 64, 64, 32);
  testing::multiply(given.inputs["q"].select(2, 0), 16);
  const Witness part{validate(given), outputs_of("int8-f16", given), Grading::given_inputs,
                     Part{Range{32, 64}, Range{1, 2}}};
  EXPECT_NE(JudgedResult(part).under(Contract::parse("q=int8,k=int8")).outcome, Outcome::fail);
}

TEST(QuantizingContracts, LeaveGradientsWithoutAVerdict) {
  Case given = softmax_case(DType::bf16, 1, 16, 64, 16);
  given.inputs[kGradOut] = testing::noise(DType::bf16, {1, 1, 16, 16}, 5);
  TensorMap outputs = testing::right_outputs(given);
  EXPECT_EQ(outcome_under("weights=e4m3", given, outputs), Outcome::pass);
  testing::multiply(outputs.at("grad.q"), 2);
  EXPECT_EQ(outcome_under("weights=e4m3", given, outputs), Outcome::uninformative);
}

TEST(QuantizingContracts, ExactPropertiesAllowForSharedScales) {
  const GateOptions options = {
      .properties = {"causality", "hidden-keys", "independence", "state-carry", "packing"},
      .dims = DimRules::parse({"Lq=1..200", "Lk=1..200"}),
      .cases = 25};
  for (const char* kernel : {"fp8-flushed", "int8-f16"}) {
    EXPECT_FALSE(fails(gate_on(kernel, options, /*exact_cases_only=*/false))) << kernel;
  }
}

TEST(QuantizingContracts, StaySharpOnStoredInputs) {
  const GateOptions options = {.params = Params::parse(R"({"descale": "head"})"),
                               .types = TypeRequests::parse({"e4m3"}).by_name,
                               .cases = 10};
  EXPECT_FALSE(fails(gate_on("fp8-hopper", options, /*exact_cases_only=*/true)));
  for (const char* fault :
       {"fp8-key-dropped", "fp8-k-descale-high", "fp8-q-descale-low", "fp8-v-descale-low"}) {
    EXPECT_TRUE(fails(gate_on(fault, options, /*exact_cases_only=*/true))) << fault;
  }
}

}  // namespace
}  // namespace attncheck
