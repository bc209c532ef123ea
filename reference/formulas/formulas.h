// The table of formulas. Include it only where a scalar type is instantiated.
#pragma once

#include <map>

#include "reference/formulas/axial.h"
#include "reference/formulas/gated_delta.h"
#include "reference/formulas/transformer_layer.h"
#include "reference/sequences.h"

namespace attncheck::reference {

template <class T>
TensorMap evaluate_formula(const Problem& problem, const Arithmetic<T>& m) {
  using Formula = void (*)(const Arithmetic<T>&, const Problem&, const TensorMap&);
  static const std::map<std::string, Formula> kFormulas = {
      {"softmax", softmax<T>},
      {"linear", linear<T>},
      {"gated_delta", gated_delta<T>},
      {"rope", rope<T>},
      {"axial_contract", axial_contract<T>},
      {"rmsnorm", rmsnorm<T>},
      {"swiglu", swiglu<T>},
      {"fractal", fractal<T>},
      {"hybrid", hybrid<T>},
      {"transformer_layer", transformer_layer<T>},
      {"axial", axial<T>},
  };
  if (is_packed(problem)) {
    const std::vector<Sequence> sequences = sequences_of(problem);
    std::vector<TensorMap> parts;
    parts.reserve(sequences.size());
    for (const Sequence& sequence : sequences) {
      parts.push_back(evaluate_formula(sequence.problem, m));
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
    kFormulas.at(problem.variant->name)(m, problem, outputs);
  }
  return outputs;
}

}  // namespace attncheck::reference
