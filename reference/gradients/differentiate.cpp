#include "reference/gradients/differentiate.h"

#include <algorithm>

#include "core/slicing.h"
#include "reference/gradients/tracked.h"
// After tracked.h, which specializes what the formulas use.
#include "reference/formulas/formulas.h"
#include "reference/gradients/delta_chunks.h"

namespace attncheck::reference {
namespace {

Tensor put_on_tape(const Tensor& input, Tape& tape) {
  std::vector<double> nodes = input.values();
  std::ranges::transform(nodes, nodes.begin(), [&](double value) { return tape.number(value); });
  return Tensor::from_values(DType::f64, input.shape(), nodes);
}

void differentiate_whole(const Problem& problem, Formula<Tracked> formula, Tape& tape,
                         const TensorMap& gradients) {
  tape.clear();
  Problem recorded = problem.forward();
  for (auto& [name, tensor] : recorded.inputs) {
    tensor = is_float(tensor.dtype()) ? put_on_tape(tensor, tape) : tensor;
  }
  const auto out = evaluate_formula(recorded, Arithmetic<Tracked>(), formula).at("out").values();
  tape.backward(std::vector<Node>(out.begin(), out.end()), problem.input(kGradOut).values());
  for (const auto& [name, gradient] : gradients) {
    std::vector<double> values = recorded.input(differentiated_by(name)).values();
    std::ranges::transform(values, values.begin(),
                           [&](double node) { return tape.gradient(static_cast<Node>(node)); });
    gradient.assign(values);
  }
}

bool falls_apart_along(const Problem& problem, const char* dim) {
  const auto has_it_whole = [&](const TensorSpec& spec) {
    const auto axis = spec.axis_of(dim);
    return axis && spec.shape[*axis] > 1;
  };
  return std::ranges::all_of(problem.output_specs, has_it_whole);
}

// Batch items and heads that share no input go one at a time, which keeps the tape short.
void differentiate_parts(const Problem& problem, Formula<Tracked> formula, Tape& tape,
                         const TensorMap& gradients) {
  for (const char* dim : {"B", "H"}) {
    if (!falls_apart_along(problem, dim)) {
      continue;
    }
    for (int64_t i = 0; i < problem.dim(dim); ++i) {
      TensorMap own;
      for (const auto& [name, gradient] : gradients) {
        own[name] = slice_along(problem.output_spec(name), gradient, dim, {i, i + 1});
      }
      differentiate_parts(slice_problem(problem, dim, {i, i + 1}), formula, tape, own);
    }
    return;
  }
  differentiate_whole(problem, formula, tape, gradients);
}

std::vector<Formula<Tracked>> forms_of(const Problem& problem) {
  static const std::map<std::string, Formula<Tracked>> kSecondForms = {
      {"gated_delta", gated_delta<Tracked, scan_in_chunks>}};
  std::vector<Formula<Tracked>> forms = {formula_of<Tracked>(problem)};
  if (kSecondForms.contains(problem.variant->name)) {
    forms.push_back(kSecondForms.at(problem.variant->name));
  }
  return forms;
}

}  // namespace

size_t count_forms(const Problem& problem) {
  return forms_of(problem).size();
}

TensorMap differentiate(const Problem& problem, Tape& tape, size_t form) {
  TensorMap gradients;
  for (const TensorSpec& spec : problem.output_specs) {
    if (is_gradient(spec.name)) {
      gradients[spec.name] = Tensor::zeros(DType::f64, spec.shape);
    }
  }
  Tape::current() = &tape;
  differentiate_parts(problem, forms_of(problem).at(form), tape, gradients);
  return gradients;
}

}  // namespace attncheck::reference
