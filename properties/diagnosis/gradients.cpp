// Explaining a backward pass that is wrong while its forward pass is right.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "judge/delta_drift.h"
#include "properties/diagnosis/explanations.h"
#include "properties/diagnosis/hypotheses.h"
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

// The factor by which a gradient is off in a place, if that is all that is wrong.
std::optional<double> factor_in(const Place& place, const Evidence& evidence,
                                const Contract& contract) {
  // One number fits any few elements.
  constexpr size_t kLeastForFit = 16;
  // A fit that leaves more of the squared error has only soaked up a part of the fault.
  constexpr double kMostLeft = 0.5;
  std::vector<double> got(evidence.errors.got().begin(), evidence.errors.got().end());
  const std::span<const double> right = evidence.errors.expected();
  const std::vector<int64_t> positions = evidence.errors.positions(place);
  double along = 0;
  double length = 0;
  double squares = 0;
  for (const int64_t i : positions) {
    along += (got[i] - right[i]) * right[i];
    length += right[i] * right[i];
    squares += (got[i] - right[i]) * (got[i] - right[i]);
  }
  const double factor = 1 + along / length;
  if (positions.size() < kLeastForFit || !std::isnormal(factor) ||
      squares - along * along / length > kMostLeft * squares) {
    return std::nullopt;
  }
  for (const int64_t i : positions) {
    got[i] /= factor;
  }
  Witness mended = evidence.witness;
  mended.outputs[evidence.output] = Tensor::from_values(DType::f64, evidence.spec().shape, got);
  return JudgedResult(mended).under(contract).outcome == Outcome::pass ? std::optional(factor)
                                                                       : std::nullopt;
}

// In the whole gradient, or else in the wrong heads with all their rows, or else in the wrong rows.
std::optional<Explanation> gradient_factor(const Evidence& evidence, const Contract& contract,
                                           bool may_be_local) {
  const Place whole = whole_of(evidence.spec());
  if (const auto factor = factor_in(whole, evidence, contract)) {
    return Explanation{fmt::format("at {}, {} is the right one times {:.4g}",
                                   evidence.witness.problem.describe_dims(), evidence.output,
                                   *factor)};
  }
  if (!may_be_local || !evidence.is_local() || whole.size() < 2) {
    return std::nullopt;
  }
  const Place rows = with_whole_rows(evidence.place, evidence.spec());
  Place heads = rows;
  heads.end()[-2] = whole.end()[-2];
  for (const Place& place : {heads, rows}) {
    if (const auto factor = factor_in(place, evidence, contract)) {
      return Explanation{.text = fmt::format("in the wrong part, {} is the right one times {:.3g}",
                                             evidence.output, *factor),
                         .places = {place},
                         .is_partial = true};
    }
  }
  return std::nullopt;
}

std::optional<Explanation> delta_factor(const Evidence& evidence, const Contract& contract) {
  const TensorMap& outputs = evidence.judged_result.outputs();
  if (!outputs.contains("grad.q") || !outputs.contains("grad.v")) {
    return std::nullopt;
  }
  const auto drift =
      find_delta_drift(evidence.judged_result.expectation(), outputs.at("grad.q").values(),
                       outputs.at("grad.v").values(), contract);
  if (!drift) {
    return std::nullopt;
  }
  return Explanation{
      .text =
          fmt::format("the gradients follow a Δ = grad_out·out that is {:.3g} times the right one",
                      drift->factor),
      .places = {whole_of(evidence.spec())},
      .within_truncation = is_within_truncation(drift->factor, evidence.witness.problem)};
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
    auto found = gradient_factor(cases[i], contract, /*may_be_local=*/cases.size() == 1);
    found = found ? found : delta_factor(cases[i], contract);
    if (found) {
      found->text.insert(0, start);
      if (cases.size() > 1) {
        found->places.clear();  // they are of this witness alone
      }
      return found;
    }
  }
  return std::nullopt;
}

}  // namespace attncheck
