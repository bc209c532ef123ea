// The table of formulas. Include it only where a scalar type is instantiated.
#pragma once

#include <map>

#include "reference/formulas/headers.inc"
#include "reference/sequences.h"

namespace attncheck::reference {

template <class T>
using Formula = void (*)(const Arithmetic<T>&, const Problem&, const TensorMap&);

template <class T>
Formula<T> formula_of(const Problem& problem) {
  static const std::map<std::string, Formula<T>> kFormulas = {
// NOLINTNEXTLINE(bugprone-macro-parentheses): a template's name takes none
#define ATTNCHECK_VARIANT(name) {#name, name<T>},
#include "reference/formulas/variants.inc"
  };
  return kFormulas.at(problem.variant->name);
}

template <class T>
TensorMap evaluate_formula(const Problem& problem, const Arithmetic<T>& m, Formula<T> formula) {
  if (is_packed(problem)) {
    const std::vector<Sequence> sequences = sequences_of(problem);
    std::vector<TensorMap> parts;
    parts.reserve(sequences.size());
    for (const Sequence& sequence : sequences) {
      parts.push_back(evaluate_formula(sequence.problem, m, formula));
    }
    return join_outputs(problem, sequences, parts);
  }
  TensorMap outputs;
  bool empty = true;
  for (const TensorSpec& spec : problem.output_specs) {
    outputs[spec.name] = Tensor::zeros(DType::f64, spec.shape);
    empty = empty && outputs[spec.name].size() == 0;
  }
  if (!empty) {
    formula(m, problem, outputs);
  }
  return outputs;
}

template <class T>
TensorMap evaluate_formula(const Problem& problem, const Arithmetic<T>& m) {
  return evaluate_formula(problem, m, formula_of<T>(problem));
}

}  // namespace attncheck::reference
