#include "core/weighting.h"

#include "core/error.h"

namespace attncheck {

bool has_sigmoid_weights(const Params& params) {
  return params.has(kWeight) && params.word(kWeight) == "sigmoid";
}

double dropout_rate(const Params& params) {
  return params.has(kDropoutP) ? params.real(kDropoutP) : 0;
}

bool lacks_pattern(const Problem& problem) {
  return dropout_rate(problem.params) > 0 && problem.find(kKeep) == nullptr;
}

void require_pattern(const Problem& problem) {
  if (lacks_pattern(problem)) {
    refuse(
        "tensor 'keep' is missing: with dropout_p={}, the answer depends on which weights were "
        "dropped. Save that pattern as 'keep' [B,Hq,Lq,Lk], true where a weight stays, or give "
        "the kernel itself to `compare --impl`, which reads the pattern out",
        dropout_rate(problem.params));
  }
}

const Tensor* pattern_of(const Problem& problem) {
  require_pattern(problem);
  return dropout_rate(problem.params) > 0 ? problem.find(kKeep) : nullptr;
}

Problem with_pattern(const Problem& problem, const Tensor& keep) {
  const TensorSchema& schema = *problem.variant->find_input(kKeep);
  Problem result = without_pattern(problem);
  result.inputs[kKeep] = keep;
  result.input_specs.push_back({.name = kKeep,
                                .role = schema.role,
                                .axes = schema.axes,
                                .shape = keep.shape(),
                                .dtype = keep.dtype(),
                                .optional = true});
  std::erase(result.absent, kKeep);
  return result;
}

Problem without_pattern(Problem problem) {
  if (problem.inputs.erase(kKeep) > 0) {
    std::erase_if(problem.input_specs, [](const TensorSpec& spec) { return spec.name == kKeep; });
    problem.absent.emplace_back(kKeep);
  }
  return problem;
}

Case without_dropout(const Problem& problem) {
  Case plain = problem.to_case();
  plain.params = plain.params.without(kDropoutP).without(kDropoutSeed);
  plain.inputs.erase(kKeep);
  return plain;
}

bool takes_dropout_seed(const Traits& traits) {
  return contains(traits.asks_for, kDropoutSeed) || traits.needs_requests;
}

bool draws_own_pattern(const Traits& traits, const Problem& problem) {
  if (dropout_rate(problem.params) == 0 || lacks_pattern(problem)) {
    return lacks_pattern(problem);
  }
  // A program that is handed a pattern and no seed can only follow it.
  const bool takes_keep = contains(traits.asks_for, kKeep) || traits.needs_requests;
  return !takes_keep || (problem.given.has(kDropoutSeed) && takes_dropout_seed(traits));
}

Problem with_seed_or_pattern(const Traits& traits, Problem problem) {
  if (problem.find(kKeep) == nullptr) {
    return problem;
  }
  if (dropout_rate(problem.params) == 0 || draws_own_pattern(traits, problem)) {
    return without_pattern(std::move(problem));
  }
  problem.given = problem.given.without(kDropoutSeed);
  problem.params = problem.params.with_integer(kDropoutSeed, 0);
  return problem;
}

}  // namespace attncheck
