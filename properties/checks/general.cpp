#include "properties/checks/general.h"

#include <fmt/core.h>

#include "core/stored/names.h"
#include "core/stored/stored.h"
#include "properties/checks/concealment.h"
#include "properties/checks/execution.h"
#include "properties/generators/fill.h"

namespace attncheck {
namespace {

std::string values_of(const Subject& subject) {
  return subject.problem().variant->inputs_that_are(TensorTrait::values).at(0);
}

// The subject with other values and no initial state, which would add a constant term.
Case with_values(const Subject& subject, const Tensor& values) {
  Case changed = subject.problem().to_case();
  for (const TensorSchema& state : subject.problem().variant->carried()) {
    changed.inputs.erase(state.feeds);
  }
  changed.inputs[values_of(subject)] = values;
  return changed;
}

Tensor input_like(const Subject& subject, const std::string& input, std::string_view name,
                  const Fill& fill) {
  const Tensor& model = subject.problem().input(input);
  return make_tensor(model.dtype(), model.shape(), mix(subject.seed, name), fill);
}

// a − 2b
Tensor combined(const Tensor& a, const Tensor& b, DType dtype) {
  std::vector<double> values = a.values();
  const std::vector<double> other = b.values();
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] -= 2 * other[i];
  }
  return Tensor::from_values(dtype, a.shape(), values);
}

}  // namespace

Check weights_sum(Subject& subject) {
  const auto ones = Subject::derive(
      with_values(subject, input_like(subject, values_of(subject), "ones", constant(1))));
  return [ones](Trial& trial) {
    const std::string when = "with every value 1, which makes the output the sum of the weights";
    const auto got = trial.run(ones->problem(), when);
    if (got && !ones->allowances(trial.contract()).out_of_range) {
      // Empty rows and sinks keep some of the weight, and the reference knows how much.
      const reference::Allowance& allowance = trial.allowance(*ones);
      const auto budget = [&](int64_t i) { return slack(allowance, i); };
      trial.expect_near("out", got->at("out"), ones->outputs().at("out"), budget, when);
    }
  };
}

Check linear_in(Subject& subject, const std::string& input, const Names& outputs,
                const std::function<Case(const Tensor&)>& with_input) {
  // Eighths up to 2, so that a − 2b is exact in every type.
  const Fill eighths = [](const Element& e) { return static_cast<double>(e.below(33) - 16) / 8; };
  const bool has_codes = type_named_for(input, subject.problem().given).has_value();
  const Tensor units = has_codes ? exact_units(subject.problem(), input) : Tensor();
  const Fill whole_units = [&](const Element& e) {
    return static_cast<double>(e.below(3) - 1) * units.at({e[0], e[1], e[2], e[3]});
  };
  const Tensor a = input_like(subject, input, "a", has_codes ? whole_units : eighths);
  const Tensor b = input_like(subject, input, "b", has_codes ? whole_units : eighths);
  const std::vector parts = {Subject::derive(with_input(a)), Subject::derive(with_input(b)),
                             Subject::derive(with_input(combined(a, b, a.dtype())))};
  return [=](Trial& trial) {
    const std::string when = fmt::format("with {} = a − 2b, against f(a) − 2·f(b)", input);
    std::vector<TensorMap> results;
    for (const auto& part : parts) {
      const auto got = trial.run(part->problem(), when);
      if (!got || part->allowances(trial.contract()).out_of_range) {
        return;
      }
      results.push_back(*got);
    }
    for (const std::string& name : outputs) {
      if (!results[0].contains(name) || !results[1].contains(name) || !results[2].contains(name)) {
        continue;
      }
      const reference::Allowance& of_a = trial.allowance(*parts[0], name);
      const reference::Allowance& of_b = trial.allowance(*parts[1], name);
      const reference::Allowance& of_both = trial.allowance(*parts[2], name);
      const auto tolerance = [&](int64_t i) {
        return slack(of_a, i) + 2 * slack(of_b, i) + slack(of_both, i);
      };
      const Tensor wanted = combined(results[0].at(name), results[1].at(name), DType::f64);
      trial.expect_near(name, results[2].at(name), wanted, tolerance, when);
    }
  };
}

Check linearity(Subject& subject) {
  return linear_in(subject, values_of(subject), {"out"},
                   [&](const Tensor& values) { return with_values(subject, values); });
}

Check independence(Subject& subject) {
  const Problem& problem = subject.problem();
  std::vector<Concealment> concealments;
  for (const std::string& dim : problem.variant->dims_that_are(DimTrait::independent)) {
    if (problem.dims.contains(dim) && problem.dim(dim) > 1) {
      const int64_t index = subject.draw(dim, problem.dim(dim));
      concealments.push_back(
          conceal_range(problem, dim, {index, index + 1},
                        fmt::format("the inputs at index {} of {}", index, dim)));
    }
  }
  return unaffected_by(subject, concealments, "independence", Demand::within_budget);
}

Check strides(Subject& subject) {
  return [seed = subject.seed](Trial& trial) {
    const std::string when = "with the same inputs as strided views";
    for (uint64_t run = 0; run < kKindsOfView; ++run) {
      if (const auto got =
              trial.run(trial.problem(), when, {.stride_seed = seed * kKindsOfView + run})) {
        trial.expect_right(*got, when);
      }
    }
  };
}

Check determinism(Subject& /*subject*/) {
  return [](Trial& trial) {
    constexpr int kRuns = 2;
    const std::string when = "when run again";
    // All are judged before any bits are compared, so that a finding cannot hide a wrong result.
    std::vector<TensorMap> results;
    Series series = trial.begin_series();
    for (int run = 0; run < kRuns; ++run) {
      if (auto got = trial.run(series, trial.problem(), {.place = run}, when)) {
        results.push_back(std::move(*got));
      }
    }
    for (const TensorMap& got : results) {
      trial.expect_same_bits(got, trial.outputs(), when);
    }
  };
}

Check batch_invariance(Subject& subject) {
  const Problem& problem = subject.problem();
  if (!problem.dims.contains("B") || problem.dim("B") < 2) {
    return {};
  }
  // By itself, an item has b = 0.
  const int64_t item = problem.mods.vary_along("B") ? 0 : subject.draw("item", problem.dim("B"));
  Case alone = problem.to_case();
  slice_inputs(problem, "B", {item, item + 1}, alone.inputs);
  return [item, single = Subject::derive(alone)](Trial& trial) {
    const std::string when = fmt::format("with batch item {} run alone", item);
    if (const auto got = trial.run(single->problem(), when)) {
      TensorMap wanted;
      for (const auto& [name, tensor] : trial.outputs()) {
        wanted[name] =
            slice_along(trial.problem().output_spec(name), tensor, "B", {item, item + 1});
      }
      try {
        trial.expect_same_bits(*got, wanted, when);
      } catch (const Violation&) {
        trial.expect_answer(*single, *got, when);
        throw;
      }
    }
  };
}

}  // namespace attncheck
