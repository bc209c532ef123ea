#include "properties/checks/concealment.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <iterator>
#include <set>

#include "core/stored/stored.h"
#include "properties/variants/suite.h"
#include "reference/empty_rows.h"
#include "reference/evaluate.h"

namespace attncheck {
namespace {

using Replace = std::function<double(const std::string& input, double old_value, uint64_t noise)>;

Problem altered(const Problem& problem, const Concealment& concealment, const Names& only,
                const Replace& replace) {
  Problem result = problem;
  for (const auto& [name, region] : concealment.regions) {
    if (!only.empty() && !contains(only, name)) {
      continue;
    }
    const Tensor& original = problem.input(name);
    std::vector<double> values = original.values();
    const std::vector<float> inside = region.broadcast_to(original.shape()).values<float>();
    const uint64_t seed = mix(0, name);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = inside[i] != 0 ? replace(name, values[i], mix(seed, i)) : values[i];
    }
    result.inputs[name] = Tensor::from_values(original.dtype(), original.shape(), values);
  }
  return result;
}

// Clearly different, and still moderate.
Replace other_values(const Variant& variant) {
  return [bounded = variant.inputs_that_are(TensorTrait::bounded)](
             const std::string& input, double old_value, uint64_t noise) {
    return contains(bounded, input) ? old_value * std::abs(signed_unit(noise))
                                    : 2 * signed_unit(noise) - old_value;
  };
}

// It leaves every scale as it was, since those follow sizes.
double negated(const std::string& /*input*/, double old_value, uint64_t /*noise*/) {
  return -old_value;
}

double not_finite(const std::string& /*input*/, double /*old_value*/, uint64_t noise) {
  constexpr double kValues[] = {NAN, NAN, INFINITY, -INFINITY};
  return kValues[noise % 4];
}

struct Variation {
  Problem problem;
  std::string when;
  bool exact;
};

std::vector<Variation> variations(const Subject& subject, const Concealment& concealment,
                                  Demand demand, const Replace& other_value) {
  const Problem& problem = subject.problem();
  if (demand == Demand::tolerates_nan) {
    return {{on_grid(altered(problem, concealment, {}, not_finite)),
             "with NaN and Inf in " + concealment.what, false}};
  }
  std::vector<Variation> result = {{on_grid(altered(problem, concealment, {}, other_value)),
                                    "after changing " + concealment.what,
                                    demand == Demand::all_exact}};
  const Names values = problem.variant->inputs_that_are(TensorTrait::values);
  const auto is_concealed = [&](const std::string& name) {
    return concealment.regions.contains(name);
  };
  if (demand == Demand::values_exact && std::ranges::any_of(values, is_concealed)) {
    result.push_back({on_grid(altered(problem, concealment, values, other_value)),
                      "after changing only the values of " + concealment.what, true});
  }
  return result;
}

// A kernel need not repeat its bits. One that does not cannot be held to them.
bool repeats(Trial& trial, const Problem& problem, const TensorMap& first) {
  // A race that shows in half of the runs slips through eight of them once in 256 times.
  constexpr int kRuns = 4;
  for (int run = 0; run < kRuns; ++run) {
    const auto again = trial.run(problem, "when run again");
    const auto same = [&](const auto& output) {
      return again->contains(output.first) && same_bits(output.second, again->at(output.first));
    };
    if (!again || !std::ranges::all_of(first, same)) {
      return false;
    }
  }
  return true;
}

void check_variation(Trial& trial, const Variation& variation, const Protected& safe) {
  const auto got = trial.run(variation.problem, variation.when);
  std::optional<Expectation> changed;
  if (trial.couples_tokens()) {
    changed.emplace(variation.problem, /*digits50_work=*/0);
  }
  const auto compare = [&](bool exactly) {
    for (const TensorSpec& spec : trial.problem().output_specs) {
      if (!got->contains(spec.name) || !trial.outputs().contains(spec.name) ||
          !safe.contains(spec.name)) {
        continue;
      }
      const reference::Allowance& allowance = trial.allowance(spec.name);
      const reference::Allowance& now = changed ? trial.allowance(*changed, spec.name) : allowance;
      const std::vector<bool>& kept = safe.at(spec.name);
      const auto tolerance = [&](int64_t i) -> double {
        const bool is_free = !kept[i] || allowance.budget[i] == reference::kAnyFinite;
        return is_free ? INFINITY : exactly ? 0 : slack(allowance, i) + slack(now, i);
      };
      trial.expect_near(spec.name, got->at(spec.name), trial.outputs().at(spec.name), tolerance,
                        variation.when);
    }
  };
  if (!got) {
    return;
  }
  compare(/*exactly=*/false);
  try {
    if (variation.exact) {
      compare(/*exactly=*/true);
    }
  } catch (const Violation&) {
    if (repeats(trial, trial.problem(), trial.outputs()) &&
        repeats(trial, variation.problem, *got)) {
      throw;
    }
  }
}

}  // namespace

Concealment conceal_range(const Problem& problem, const std::string& dim, Range range,
                          std::string what) {
  Concealment concealment{std::move(what)};
  for (const TensorSpec& spec : problem.input_specs) {
    const auto axis = spec.axis_of(dim);
    if (axis && !spec.broadcasts && spec.name != kGradOut &&
        (spec.role == TensorRole::activation || spec.role == TensorRole::wide)) {
      Shape shape(spec.shape.size(), 1);
      shape[*axis] = spec.shape[*axis];
      const Tensor region = Tensor::zeros(DType::boolean, shape);
      region.slice(*axis, range.begin, range.end).fill(1);
      concealment.regions[spec.name] = region;
    }
  }
  return concealment;
}

std::vector<Concealment> conceal_future(const Subject& subject) {
  const Problem& problem = subject.problem();
  const Names causal = problem.variant->dims_that_are(DimTrait::causal);
  if (causal.empty() || !problem.dims.contains(causal[0]) || problem.dim(causal[0]) < 2) {
    return {};
  }
  const std::string& dim = causal[0];
  const int64_t length = problem.dim(dim);
  const int64_t anywhere = 1 + subject.draw("cut", length - 1);
  const auto tile_edge = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(length - 1)));
  std::vector<Concealment> result;
  for (const int64_t cut : std::set<int64_t>{anywhere, tile_edge}) {
    result.push_back(
        conceal_range(problem, dim, {cut, length}, fmt::format("the tokens from {} on", cut)));
  }
  return result;
}

std::vector<Concealment> conceal_keys(const Subject& subject) {
  const Problem& problem = subject.problem();
  std::vector<Concealment> result;
  const Variant& variant = *problem.variant;
  for (const std::string& dim :
       variant.dims_counting({Counts::past_tokens, Counts::keys, Counts::tokens})) {
    const int64_t keys = variant.find_dim(dim)->is(DimTrait::attended) ? problem.dim(dim) : 0;
    if (keys == 0) {
      continue;
    }
    for (const int64_t key : std::set<int64_t>{0, subject.draw("key", keys), keys - 1}) {
      result.push_back(
          conceal_range(problem, dim, {key, key + 1},
                        fmt::format("key {} of {}={}, where it is hidden", key, dim, keys)));
    }
  }
  return result;
}

std::vector<Concealment> everything_hidden(const Subject& subject) {
  std::vector<Concealment> all = conceal_future(subject);
  const auto more =
      subject.suite.conceal_more ? subject.suite.conceal_more(subject) : conceal_keys(subject);
  all.insert(all.end(), more.begin(), more.end());
  return all;
}

Protected protected_outputs(const Problem& problem, const Concealment& concealment,
                            std::string_view property) {
  Problem poisoned = altered(problem.forward(), concealment, {}, [](auto&&...) { return NAN; });
  const Params claimed = claim_of(*problem.variant, property).value_or(Params());
  for (const std::string& name : claimed.names()) {
    if (poisoned.params.has(name)) {
      poisoned.params = poisoned.params.with_value_of(name, claimed);
    }
  }
  Protected result;
  for (const auto& [name, tensor] : reference::evaluate_f64(poisoned)) {
    if (tensor.size() > 0) {
      std::ranges::transform(tensor.values(), std::back_inserter(result[name]),
                             [](double value) { return !std::isnan(value); });
    }
  }
  // Gradients sum over the outputs, so they are safe only if every one of those is.
  const bool all_safe = std::ranges::count(result["out"], false) == 0;
  for (const TensorSpec& spec : problem.output_specs) {
    if (is_gradient(spec.name)) {
      result[spec.name].assign(element_count(spec.shape), all_safe);
    }
  }
  return result;
}

Check unaffected_by(Subject& subject, const std::vector<Concealment>& concealments,
                    std::string_view property, Demand demand) {
  struct Attempt {
    Concealment concealment;
    Protected safe;
    std::vector<Variation> variations;
  };
  std::vector<Attempt> attempts;
  const Replace other_value = other_values(*subject.problem().variant);
  for (const Concealment& concealment : concealments) {
    Protected safe = protected_outputs(subject.problem(), concealment, property);
    if (std::ranges::count(safe["out"], true) > 0) {
      attempts.push_back(
          {concealment, std::move(safe), variations(subject, concealment, demand, other_value)});
    }
  }
  if (attempts.empty()) {
    return {};
  }
  return [attempts = std::move(attempts), &subject, demand](Trial& trial) {
    // A shared scale does break the promise that no change moves a bit.
    const bool keeps_scales = trial.couples_tokens() && demand != Demand::all_exact;
    for (const auto& [concealment, safe, usual] : attempts) {
      for (const Variation& variation :
           keeps_scales ? variations(subject, concealment, demand, negated) : usual) {
        check_variation(trial, variation, safe);
      }
    }
  };
}

}  // namespace attncheck
