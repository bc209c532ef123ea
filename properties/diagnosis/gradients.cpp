// Explaining a backward pass that is wrong while its forward pass is right.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "properties/diagnosis/explanations.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

// Judges the witness's gradients beside a right forward result of the reading.
Judgement judge_gradients(const Witness& witness, const Case& reading, const Contract& contract) {
  Expectation expectation(validate(reading), /*digits50_work=*/0);
  TensorMap outputs = {{"out", expectation.outputs().at("out")}};
  for (const TensorSpec& spec : expectation.problem().output_specs) {
    if (is_gradient(spec.name) && witness.outputs.contains(spec.name)) {
      outputs[spec.name] = witness.outputs.at(spec.name);
    }
  }
  require_result_fits(expectation.problem(), outputs);
  return judge(expectation, outputs, contract, {witness.grading, /*find_tightest=*/false});
}

bool passes(const Witness& witness, const Case& reading, const Contract& contract) {
  try {
    return judge_gradients(witness, reading, contract).outcome == Outcome::pass;
  } catch (const InputError&) {
    return false;
  }
}

Conventions readings_of(const Problem& problem) {
  const auto conventions = suite_for(problem.variant->name).conventions;
  Conventions all = conventions ? conventions(problem) : Conventions();
  for (const TensorSpec& spec : problem.input_specs) {
    if (spec.optional) {
      all.push_back(
          {fmt::format("the case without '{}'", spec.name), without_inputs(problem, {spec.name})});
    }
  }
  return all;
}

std::optional<std::string> common_reading(const std::vector<Evidence>& cases,
                                          const Contract& contract, Deadline deadline) {
  for (const Convention& convention : readings_of(cases[0].witness.problem)) {
    const auto explains = [&](const Evidence& evidence) {
      const Witness& witness = evidence.witness;
      return std::ranges::any_of(readings_of(witness.problem), [&](const Convention& own) {
        return own.description == convention.description && !is_past(deadline) &&
               passes(witness, own.reading, contract);
      });
    };
    if (std::ranges::all_of(cases, explains)) {
      return "the gradients match " + convention.description;
    }
  }
  return std::nullopt;
}

// The factor by which a gradient is off, if that is all that is wrong.
std::optional<double> factor_of(const Evidence& evidence, const Contract& contract) {
  // One number fits any few elements.
  constexpr size_t kLeastForFit = 16;
  std::vector<double> got(evidence.errors.got().begin(), evidence.errors.got().end());
  const std::span<const double> right = evidence.errors.expected();
  const double factor = std::inner_product(got.begin(), got.end(), right.begin(), 0.0) /
                        std::inner_product(right.begin(), right.end(), right.begin(), 0.0);
  if (got.size() < kLeastForFit || !std::isnormal(factor)) {
    return std::nullopt;
  }
  std::ranges::transform(got, got.begin(), [&](double x) { return x / factor; });
  Witness mended = evidence.witness;
  mended.outputs[evidence.output] = Tensor::from_values(DType::f64, evidence.spec().shape, got);
  return Hearing(mended).under(contract).outcome == Outcome::pass ? std::optional(factor)
                                                                  : std::nullopt;
}

}  // namespace

std::optional<Explanation> explain_gradients(const std::vector<Evidence>& cases,
                                             const Contract& contract, Deadline deadline) {
  const std::string start = "the forward pass is right, and ";
  if (const auto reading = common_reading(cases, contract, deadline)) {
    return Explanation{start + *reading};
  }
  if (std::ranges::count(cases, cases[0].output, &Evidence::output) < std::ssize(cases)) {
    return std::nullopt;
  }
  for (size_t i = 0; i < cases.size() && !is_past(deadline); ++i) {
    if (const auto factor = factor_of(cases[i], contract)) {
      return Explanation{start + fmt::format("at {}, {} is the right one times {:.4g}",
                                             cases[i].witness.problem.describe_dims(),
                                             cases[i].output, *factor)};
    }
  }
  return std::nullopt;
}

}  // namespace attncheck
