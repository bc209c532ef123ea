// Explaining a backward pass that is wrong while its forward pass is right.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "properties/diagnosis/diagnosis.h"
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

std::optional<std::string> common_reading(const std::vector<Witness>& witnesses,
                                          const Contract& contract) {
  for (const Convention& convention : readings_of(witnesses[0].problem)) {
    const auto explains = [&](const Witness& witness) {
      return std::ranges::any_of(readings_of(witness.problem), [&](const Convention& own) {
        return own.description == convention.description && passes(witness, own.reading, contract);
      });
    };
    if (std::ranges::all_of(witnesses, explains)) {
      return "the gradients match " + convention.description;
    }
  }
  return std::nullopt;
}

// The factor by which one gradient is off, if that is all that is wrong.
std::optional<double> factor_of(Witness witness, const std::string& name,
                                const Contract& contract) {
  // One number fits any few elements.
  constexpr size_t kLeastForFit = 16;
  if (!witness.outputs.contains(name)) {
    return std::nullopt;
  }
  Tensor& gradient = witness.outputs.at(name);
  std::vector<double> got = gradient.values();
  const auto right = Expectation(witness.problem, /*digits50_work=*/0).outputs().at(name).values();
  const double factor = std::inner_product(got.begin(), got.end(), right.begin(), 0.0) /
                        std::inner_product(right.begin(), right.end(), right.begin(), 0.0);
  if (got.size() < kLeastForFit || !std::isnormal(factor)) {
    return std::nullopt;
  }
  std::ranges::transform(got, got.begin(), [&](double x) { return x / factor; });
  gradient = Tensor::from_values(DType::f64, gradient.shape(), got);
  return passes(witness, witness.problem.to_case(), contract) ? std::optional(factor)
                                                              : std::nullopt;
}

bool is_wrong(const OutputScore& score, Grading grading) {
  return score.over_budget > 0 || (grading != Grading::off && score.grade_is_high());
}

}  // namespace

std::optional<std::string> explain_gradients(const std::vector<Witness>& witnesses,
                                             const Contract& contract) {
  const std::string start = "the forward pass is right, and ";
  if (const auto reading = common_reading(witnesses, contract)) {
    return start + *reading;
  }
  Names wrong;
  for (const Witness& witness : witnesses) {
    for (const OutputScore& score :
         judge_gradients(witness, witness.problem.to_case(), contract).scores) {
      if (is_wrong(score, witness.grading) && !contains(wrong, score.output)) {
        wrong.push_back(score.output);
      }
    }
  }
  for (const Witness& witness : wrong.size() == 1 ? witnesses : std::vector<Witness>()) {
    if (const auto factor = factor_of(witness, wrong[0], contract)) {
      return start + fmt::format("at {}, {} is the right one times {:.4g}",
                                 witness.problem.describe_dims(), wrong[0], *factor);
    }
  }
  // Last, since a small mistake in a formula fits a looser contract too.
  for (const Contract& looser : Contract::ladder(witnesses[0].problem.storage)) {
    const auto meets = [&](const Witness& w) { return passes(w, w.problem.to_case(), looser); };
    if (std::ranges::all_of(witnesses, meets)) {
      return start + rounds_too_much("the backward pass", contract, looser);
    }
  }
  return wrong.empty() ? std::nullopt : std::optional(start + "the error is in " + join(wrong));
}

}  // namespace attncheck
