#include "properties/checks/reuse.h"

#include <fmt/core.h>

#include <algorithm>

#include "properties/checks/derived_cases.h"
#include "reference/sequences.h"

namespace attncheck {
namespace {

struct ReuseStep {
  std::shared_ptr<Expectation> expectation;
  Turn turn;
  std::string when;
};

struct Change {
  std::optional<Problem> problem;
  std::string what;
};

// A cache may look at one input only, or at the start of each.
Change change_one_input(const Subject& subject, const Problem& last) {
  const TensorSpec& spec = last.input_specs[subject.draw("input", std::ssize(last.input_specs))];
  const Tensor& other = subject.problem().input(spec.name);
  const Tensor mixed = last.input(spec.name).clone();
  const int64_t rows = mixed.size() / std::max<int64_t>(spec.row_width(), 1);
  const int64_t first = spec.role == TensorRole::scale ? 0 : rows / 2 * spec.row_width();
  const auto second_half = [&](const Tensor& tensor) {
    return tensor.reshape({tensor.size()}).slice(0, first, tensor.size());
  };
  second_half(mixed).copy_from(second_half(other));
  Case changed = last.to_case();
  changed.inputs[spec.name] = mixed;
  return {if_allowed(changed, subject.limits),
          fmt::format("only {}'{}' changed", first > 0 ? "the second half of " : "", spec.name)};
}

// It is drawn from all of them, because a replay does not know which ones the kernel takes.
Change change_one_parameter(const Subject& subject, const Problem& last) {
  std::vector<ParamSpec> specs = last.variant->params;
  std::erase_if(specs, [&](const ParamSpec& spec) {
    const bool is_real = spec.kind == ParamSpec::Kind::real && last.params.is_set(spec.name);
    if (spec.on_request && !last.given.is_set(spec.name)) {
      return true;
    }
    return spec.kind != ParamSpec::Kind::flag && !(is_real && last.params.real(spec.name) != 0);
  });
  if (specs.empty()) {
    return {};
  }
  const ParamSpec& spec = specs[subject.draw("parameter", std::ssize(specs))];
  Case changed = last.to_case();
  changed.params = spec.kind == ParamSpec::Kind::flag
                       ? last.given.with_flag(spec.name, !last.params.flag(spec.name))
                       : last.given.with_real(spec.name, last.params.real(spec.name) / 2);
  const auto problem = if_allowed(changed, subject.limits);
  const bool keeps_shapes = problem && problem->dims == last.dims;
  return {keeps_shapes ? problem : std::nullopt,
          fmt::format("only {} changed, to {}", spec.name, changed.params.text(spec.name))};
}

std::optional<Problem> another_shape(const Problem& problem, const Limits& limits) {
  if (reference::is_packed(problem)) {
    return if_allowed(reference::sequences_of(problem).back().problem.to_case(), limits);
  }
  for (const Names& dims : {Names{"Lk", "Lq"}, {"Lk"}, {"Lq"}, {"L"}, {"T"}, {"B"}}) {
    const int64_t size = problem.dims.contains(dims[0]) ? problem.dim(dims[0]) : 0;
    for (int64_t shorter = size / 2; shorter > 0; --shorter) {
      if (limits.dims.allows(dims[0], shorter, {})) {
        if (auto cut = cut_to(problem, dims, shorter, limits)) {
          return cut;
        }
        break;
      }
    }
  }
  return std::nullopt;
}

std::vector<ReuseStep> plan_steps(Subject& subject) {
  const auto with_oracle = [](const Problem& problem) {
    return Subject::derive(problem.to_case());
  };
  // The subject outlives its checks, so this owns nothing.
  const std::shared_ptr<Expectation> own(std::shared_ptr<void>(), &subject.expectation);
  const auto renewed = with_oracle(
      with_new_contents(subject.problem(), subject.limits, [](const TensorSpec&) { return true; }));
  std::vector<ReuseStep> steps = {
      {own, {.place = 0}, "when run again"},
      {renewed, {.place = 0}, "when called again with new contents at the same addresses"}};
  const Change change = subject.draw("change", 2) == 0
                            ? change_one_input(subject, renewed->problem())
                            : change_one_parameter(subject, renewed->problem());
  if (change.problem) {
    steps.push_back({with_oracle(*change.problem),
                     {.place = 0},
                     "when called again at the same addresses with " + change.what});
  }
  std::string back = "when given its first inputs again";
  if (const auto other = another_shape(renewed->problem(), subject.limits)) {
    const std::string dims = other->describe_dims();
    steps.push_back({with_oracle(*other), {.place = 1}, "when called next with " + dims});
    back += " after a call with " + dims;
  }
  steps.push_back({own, {.place = 0}, back});
  steps.push_back({renewed, {.place = 2}, "when called with the same shapes at new addresses"});
  if (subject.problem().has_gradients()) {
    steps.push_back({own,
                     {.place = 2, .interleaved = true},
                     "with another forward pass before the backward one"});
  }
  return steps;
}

void check_steps(Trial& trial, const std::vector<ReuseStep>& steps) {
  // The oracle works first, so that other threads do not wait for it to get the kernel.
  for (const ReuseStep& step : steps) {
    step.expectation->allowances(trial.contract());
  }
  const std::string& first = trial.problem().output_specs[0].name;
  Series series = trial.begin_series();
  std::vector<std::pair<const Expectation*, Tensor>> earlier;
  for (const ReuseStep& step : steps) {
    const auto got = trial.run(series, step.expectation->problem(), step.turn, step.when);
    if (!got) {
      continue;
    }
    const auto is_copied = [&](const auto& call) {
      return call.first != step.expectation.get() && same_bits(call.second, got->at(first));
    };
    const bool is_stale = std::ranges::any_of(earlier, is_copied);
    trial.expect_answer(
        *step.expectation, *got,
        step.when +
            (is_stale ? fmt::format(", it returned the '{}' of an earlier call", first) : ""));
    earlier.emplace_back(step.expectation.get(), got->at(first));
  }
}

}  // namespace

Check reuse(Subject& subject) {
  if (element_count(subject.problem().output_specs[0].shape) == 0) {
    return {};
  }
  return [steps = plan_steps(subject)](Trial& trial) { check_steps(trial, steps); };
}

}  // namespace attncheck
