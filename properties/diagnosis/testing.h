// Making wrong results from right ones, and hearing what is said of them.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "properties/checks/execution.h"
#include "properties/diagnosis/diagnosis.h"
#include "selftest/selftest.h"

namespace attncheck::testing {

inline TensorMap right_outputs(const Case& given) {
  const Problem problem = validate(given);
  Expectation expectation(problem, 0);
  TensorMap outputs;
  for (const TensorSpec& spec : problem.output_specs) {
    outputs[spec.name] = expectation.outputs().at(spec.name).cast(spec.dtype).clone();
  }
  return outputs;
}

inline Tensor right_out(const Case& given) {
  return right_outputs(given).at("out");
}

inline void multiply(const Tensor& tensor, double factor) {
  std::vector<double> values = tensor.values();
  std::ranges::transform(values, values.begin(), [&](double x) { return factor * x; });
  tensor.assign(values);
}

// As `compare` does it, without its 50 digits and its pictures.
inline ComparedResult compared(const Case& given, const TensorMap& outputs,
                               const std::string& contract = "fused") {
  Witness witness{validate(given), outputs};
  witness.expectation = std::make_shared<Expectation>(witness.problem, 0);
  const Contract claimed = Contract::parse(contract);
  return {.judgement = JudgedResult(witness).under(claimed),
          .diagnosis = diagnose({witness}, claimed, Deadline::max()).lines(std::nullopt)};
}

// Of a result that must fail.
inline std::string said_of(const Case& given, const TensorMap& outputs,
                           const std::string& contract = "fused") {
  const ComparedResult result = compared(given, outputs, contract);
  EXPECT_EQ(result.judgement.outcome, Outcome::fail);
  return join(result.diagnosis, "\n");
}

inline std::string said_of_out(const Case& given, const Tensor& out) {
  return said_of(given, {{"out", out}});
}

inline TensorMap outputs_of(const std::string& kernel, const Case& given) {
  return execute(*find_selftest_kernel(kernel), validate(given)).outputs;
}

}  // namespace attncheck::testing
