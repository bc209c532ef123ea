#include "properties/checks/trial.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/hash.h"
#include "core/presentations/presentation.h"
#include "core/weighting.h"
#include "judge/score.h"
#include "properties/checks/dropout.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

// Only a promise says what a kernel does with NaN and Inf. A bias of -inf is an ordinary input.
bool is_poisoned(const Problem& problem) {
  return !problem.variant->is_exact &&
         std::ranges::any_of(problem.input_specs, [&](const TensorSpec& spec) {
           const auto is_poison = [&](double x) {
             return !std::isfinite(x) && !(spec.optional && x < 0);
           };
           return find_element(problem.input(spec.name), is_poison).has_value();
         });
}

}  // namespace

Subject::Subject(Problem problem, const Limits& case_limits, uint64_t case_seed,
                 std::shared_ptr<const reference::Copies> copies)
    : expectation(std::move(problem), reference::kDigits50WorkInVerdict, std::move(copies)),
      suite(suite_for(expectation.problem().variant->name)),
      limits(case_limits),
      seed(case_seed) {}

int64_t Subject::draw(std::string_view name, int64_t count) const {
  return static_cast<int64_t>(mix(mix(seed, "property"), name) % count);
}

std::shared_ptr<Expectation> Subject::derive(const Case& changed) {
  return std::make_shared<Expectation>(validate(changed), /*digits50_work=*/0);
}

const reference::Allowance& Trial::allowance(const std::string& output) const {
  return subject_.expectation.allowances(contract_).outputs.at(output);
}

const reference::Allowance& Trial::allowance(Expectation& derived,
                                             const std::string& output) const {
  return derived.allowances(contract_).outputs.at(output);
}

bool Trial::couples_tokens() const {
  return contract_.quantization().couples_tokens() && !subject_.suite.for_quantizers.empty();
}

Problem Trial::presented() const {
  return as_presented_to(implementation_.traits(), problem());
}

Problem Trial::in_form_of_subject(Problem derived) const {
  derived.example = derived.example ? derived.example : problem().example;
  return derived;
}

std::optional<TensorMap> Trial::run_hostile(const Problem& problem, const std::string& when) try {
  return run(problem, when);
} catch (const BadRerun& fault) {
  throw Violation(fault.what());
}

bool Trial::is_inside_limits(const Problem& problem, const std::string& when) {
  if (draws_own_pattern(implementation_.traits(), problem) &&
      !shares_pattern(problem, subject_.problem())) {
    skip("a dropout pattern is the same only for one shape");
    return false;
  }
  const auto objection = subject_.limits.objection(problem);
  if (objection) {
    skip(when + ", " + *objection);
  }
  return !objection;
}

std::optional<TensorMap> Trial::run(const Problem& problem, const std::string& when,
                                    const Views& views) {
  if (!is_inside_limits(problem, when)) {
    return std::nullopt;
  }
  return accept(problem, execute(implementation_, in_form_of_subject(problem), views), when);
}

std::optional<TensorMap> Trial::run(Series& series, const Problem& problem, const Turn& turn,
                                    const std::string& when) {
  if (!is_inside_limits(problem, when)) {
    return std::nullopt;
  }
  return accept(problem, series.execute(in_form_of_subject(problem), turn), when);
}

std::optional<TensorMap> Trial::accept(const Problem& problem, Execution execution,
                                       const std::string& when) {
  if (execution.result.status == RunResult::Status::unsupported) {
    skip(execution.result.message);
    return std::nullopt;
  }
  std::optional<std::string> fault;
  if (!execution.done()) {
    fault = "the kernel failed: " + execution.result.message;
  } else if (first_.clean) {
    fault = execution.bad_write ? execution.bad_write : execution.changed_input;
  }
  if (fault && is_poisoned(problem)) {
    throw Violation(when + ", " + *fault);
  }
  if (fault) {
    throw BadRerun(when + ", " + *fault);
  }
  if (&problem == &subject_.problem() && first_.right) {
    judge_repeat(execution.outputs, when);
  }
  return std::move(execution.outputs);
}

void Trial::judge_repeat(const TensorMap& got, const std::string& when) {
  const auto is_as_before = [&](const auto& output) {
    return outputs().contains(output.first) && same_bits(output.second, outputs().at(output.first));
  };
  if (std::ranges::all_of(got, is_as_before)) {
    return;
  }
  const Judgement judgement =
      judge(subject_.expectation, got, contract_, {first_.grading, /*find_tightest=*/false});
  if (judgement.outcome == Outcome::fail) {
    throw BadRerun(when + ", " + judgement.reason);
  }
}

void Trial::expect_answer(Expectation& expectation, const TensorMap& got, const std::string& when) {
  const Judgement judgement =
      judge(expectation, got, contract_, {Grading::off, /*find_tightest=*/false});
  if (judgement.outcome == Outcome::fail) {
    throw BadRerun(when + ", " + judgement.reason);
  }
  compared_ = compared_ || judgement.outcome == Outcome::pass;
}

void Trial::expect_right(const TensorMap& got, const std::string& when) {
  for (const TensorSpec& spec : problem().output_specs) {
    if (got.contains(spec.name) && outputs().contains(spec.name)) {
      const reference::Allowance& own = allowance(spec.name);
      const auto both = [&](int64_t i) { return 2 * slack(own, i); };
      expect_near(spec.name, got.at(spec.name), outputs().at(spec.name), both, when);
    }
  }
}

void Trial::expect_near(const std::string& output, const Tensor& got, const Tensor& wanted,
                        const std::function<double(int64_t)>& tolerance, const std::string& when) {
  const std::vector<double> a = got.values();
  const std::vector<double> b = wanted.values();
  int64_t worst = -1;
  double worst_share = 1;
  for (int64_t i = 0; i < std::ssize(a); ++i) {
    if (compared_ && a[i] == b[i]) {
      continue;
    }
    const double allowed = tolerance(i);
    if (!std::isfinite(allowed)) {
      continue;
    }
    compared_ = true;
    const double share = error_share(a[i], b[i], allowed);
    if (share > worst_share) {
      worst_share = share;
      worst = i;
    }
  }
  if (worst >= 0) {
    const double allowed = tolerance(worst);
    throw Violation(fmt::format(
        "{}, {}{} is {:.9g} in place of {:.9g} ({})", when, output,
        to_string(unravel(worst, got.shape())), a[worst], b[worst],
        allowed == 0 ? "no bit may change" : fmt::format("rounding allows ± {:.2g}", allowed)));
  }
}

void Trial::expect_same_bits(const TensorMap& got, const TensorMap& wanted,
                             const std::string& when) {
  for (const TensorSpec& spec : problem().output_specs) {
    if (!got.contains(spec.name) || !wanted.contains(spec.name)) {
      continue;
    }
    if (same_bits(got.at(spec.name), wanted.at(spec.name))) {
      compared_ = compared_ || got.at(spec.name).size() > 0;
    } else {
      expect_near(
          spec.name, got.at(spec.name), wanted.at(spec.name), [](int64_t) { return 0.0; }, when);
    }
  }
}

double slack(const reference::Allowance& allowance, int64_t position) {
  return allowance.other_branches.contains(position) ? INFINITY : allowance.budget[position];
}

}  // namespace attncheck
