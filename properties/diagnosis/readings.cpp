// Other ways to read a case, which a kernel may have followed.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/layout.h"
#include "properties/diagnosis/hypotheses.h"
#include "properties/presentations/presentation_suite.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

Hypothesis matching(const std::string& what, const Case& reading, const TensorMap& outputs) {
  return {what, "the output matches " + what, reading, outputs};
}

// The same bytes, read as if the second and third axes were stored the other way round.
Tensor misread(const Tensor& tensor, bool as_sequence_first) {
  const Tensor swapped = tensor.swap_axes(1, 2);
  return as_sequence_first ? tensor.reshape(swapped.shape()).swap_axes(1, 2)
                           : swapped.reshape(tensor.shape());
}

void add_layouts(const Witness& witness, std::vector<Hypothesis>& all) {
  TensorMap outputs = witness.outputs;
  const Tensor out = outputs.at("out");
  Case reading = witness.problem.to_case();
  for (auto& [name, tensor] : reading.inputs) {
    tensor = Layout::parse({"bshd"}).convert(name, tensor, *witness.problem.variant);
  }
  all.push_back(matching("the layout with sequence and heads exchanged: try --layout bshd", reading,
                         {{"out", out.swap_axes(1, 2)}}));
  for (const bool as_sequence_first : {true, false}) {
    outputs["out"] = misread(out, as_sequence_first);
    all.push_back(
        matching("an `out` stored with sequence and heads exchanged: try --layout out=bshd",
                 witness.problem.to_case(), outputs));
  }
}

bool worst_row_sees_no_key(const Evidence& evidence) {
  const Problem& problem = evidence.witness.problem;
  const auto hidden_by = suite_for(problem.variant->name).hidden_by;
  bool sees_none = hidden_by != nullptr && evidence.output == "out";
  for (int64_t key = 0; sees_none && key < problem.input("v").dim(-2); ++key) {
    sees_none = hidden_by(problem, evidence.worst, key).has_value();
  }
  return sees_none;
}

Hypothesis nonzero_empty_rows(const Evidence& evidence) {
  const std::span<const double> right = evidence.errors.expected();
  std::vector<double> values(evidence.errors.got().begin(), evidence.errors.got().end());
  const int64_t width = evidence.spec().row_width();
  const bool may_be_declared =
      std::ranges::count(evidence.witness.problem.variant->params, "empty_rows", &ParamSpec::name) >
          0 &&
      std::ranges::all_of(values, [](double value) { return std::isfinite(value); });
  for (int64_t row = 0; row < std::ssize(values); row += width) {
    if (std::ranges::count(right.subspan(row, width), 0.0) == width) {
      std::fill_n(&values[row], width, 0.0);
    }
  }
  return {
      "empty rows",
      fmt::format("out is right except in rows that see no key, which should be 0{}",
                  may_be_declared ? ". If no caller reads them, say --param empty_rows=any" : ""),
      evidence.witness.problem.to_case(),
      {{"out", with_values(evidence, values).at("out")}}};
}

}  // namespace

TensorMap with_values(const Evidence& evidence, const std::vector<double>& values) {
  TensorMap outputs = evidence.witness.outputs;
  outputs[evidence.output] = Tensor::zeros(DType::f64, evidence.spec().shape);
  result_part(evidence.judged_result.expectation().problem(), outputs)
      .at(evidence.output)
      .assign(values);
  return outputs;
}

std::vector<Hypothesis> other_readings(const Evidence& evidence) {
  const Witness& witness = evidence.witness;
  const Problem& problem = witness.problem;
  std::vector<Hypothesis> all = shifted_lse_readings(evidence);
  if (worst_row_sees_no_key(evidence)) {
    all.push_back(nonzero_empty_rows(evidence));
  }
  const PresentationSuite* presentation = presentation_suite_of(problem);
  for (const Misreading& one :
       presentation ? presentation->misreadings(problem) : std::vector<Misreading>()) {
    // The gate shows another case than its witnesses.
    const bool is_shown = witness.grading == Grading::given_inputs;
    all.push_back(
        {one.description,
         "the output matches " + one.description + (is_shown ? ": " + one.first_place : ""),
         one.presented, witness.outputs});
  }
  const auto conventions = suite_for(problem.variant->name).conventions;
  for (const Convention& convention : conventions ? conventions(problem) : Conventions()) {
    all.push_back(matching(convention.description, convention.reading, witness.outputs));
  }
  for (const TensorSpec& spec : problem.input_specs) {
    if (spec.optional && spec.role != TensorRole::scale) {
      all.push_back(matching(fmt::format("the case without '{}': it ignores that input", spec.name),
                             without_inputs(problem, {spec.name}), witness.outputs));
    }
  }
  if (problem.variant->has_layout()) {
    add_layouts(witness, all);
  }
  return all;
}

}  // namespace attncheck
