#include "properties/checks/visible_nan.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/stored/stored.h"
#include "reference/evaluate.h"

namespace attncheck {
namespace {

struct Poisoning {
  Problem problem;
  std::string when;
  std::vector<double> expected;  // of `out`
};

bool is_nan(double value) {
  return std::isnan(value);
}

void expect_nan_shows(Trial& trial, const Poisoning& poisoning) {
  const auto got = trial.run(poisoning.problem, poisoning.when);
  if (!got) {
    return;
  }
  trial.note_compared();
  const std::vector<double> values = got->at("out").values();
  // One is enough: a kernel may pass over a key whose weight has underflowed in some rows.
  for (size_t i = 0; i < values.size(); ++i) {
    if (std::isnan(poisoning.expected[i]) && !std::isfinite(values[i])) {
      return;
    }
  }
  const auto first = std::ranges::find_if(poisoning.expected, is_nan) - poisoning.expected.begin();
  throw Violation(fmt::format("{}, every output that reads it is a number: out{} is {:.9g}",
                              poisoning.when, to_string(unravel(first, got->at("out").shape())),
                              values[first]));
}

}  // namespace

Check visible_nan(Subject& subject) {
  const Problem& problem = subject.problem();
  std::vector<Poisoning> poisonings;
  for (const TensorSpec& spec : problem.input_specs) {
    const Tensor& input = problem.input(spec.name);
    if (spec.role != TensorRole::activation || spec.optional || input.size() == 0) {
      continue;
    }
    const int64_t place = subject.draw("NaN in " + spec.name, input.size());
    std::vector<double> values = input.values();
    values[place] = NAN;
    Problem poisoned = problem;
    poisoned.inputs[spec.name] = Tensor::from_values(input.dtype(), input.shape(), values);
    // Whole codes have no NaN, and then nothing is expected of it.
    poisoned = on_grid(poisoned);
    std::vector<double> expected = reference::evaluate_f64(poisoned).at("out").values();
    if (std::ranges::any_of(expected, is_nan)) {
      const std::string where = spec.name + to_string(unravel(place, input.shape()));
      poisonings.push_back({poisoned, "with NaN in " + where, std::move(expected)});
    }
  }
  return [poisonings = std::move(poisonings)](Trial& trial) {
    for (const Poisoning& poisoning : poisonings) {
      expect_nan_shows(trial, poisoning);
    }
  };
}

}  // namespace attncheck
