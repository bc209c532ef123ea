#include "properties/checks/trial.h"

#include <fmt/core.h>

#include "core/hash.h"
#include "properties/checks/execution.h"
#include "properties/judge/score.h"
#include "properties/variants/suite.h"

namespace attncheck {

Subject::Subject(Problem problem, const Limits& case_limits, uint64_t case_seed)
    : expectation(std::move(problem), reference::kDigits50WorkInGate),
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

std::optional<TensorMap> Trial::run(const Problem& problem, const std::string& when,
                                    std::optional<uint64_t> stride_seed) {
  if (const auto objection = subject_.limits.objection(problem)) {
    skip(when + ", " + *objection);
    return std::nullopt;
  }
  Execution execution = execute(implementation_, problem, stride_seed);
  if (execution.result.status == RunResult::Status::unsupported) {
    skip(execution.result.message);
    return std::nullopt;
  }
  if (!execution.done()) {
    throw Violation(fmt::format("{}, the kernel failed: {}", when, execution.result.message));
  }
  return std::move(execution.outputs);
}

void Trial::expect_right(const TensorMap& got, const std::string& when) {
  for (const TensorSpec& spec : problem().output_specs) {
    if (got.contains(spec.name) && outputs_.contains(spec.name)) {
      const reference::Allowance& own = allowance(spec.name);
      const auto both = [&](int64_t i) { return 2 * slack(own, i); };
      expect_near(spec.name, got.at(spec.name), outputs_.at(spec.name), both, when);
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
    if (got.contains(spec.name) && wanted.contains(spec.name)) {
      expect_near(
          spec.name, got.at(spec.name), wanted.at(spec.name), [](int64_t) { return 0.0; }, when);
    }
  }
}

double slack(const reference::Allowance& allowance, int64_t position) {
  return allowance.other_branches.contains(position) ? INFINITY : allowance.budget[position];
}

}  // namespace attncheck
