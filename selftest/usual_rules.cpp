#include "selftest/usual_rules.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "core/error.h"
#include "core/parallel.h"
#include "core/weighting.h"
#include "judge/score.h"
#include "properties/checks/dropout.h"
#include "properties/checks/execution.h"
#include "properties/gate/plan.h"

namespace attncheck {
namespace {

// More shapes and options than most test suites have, and all of them drawn by our generators.
constexpr int64_t kCases = 24;

struct Rule {
  const char* name;
  bool (*accepts)(const std::vector<double>& got, const std::vector<double>& right, DType dtype);
};

double relative_square_error(const std::vector<double>& got, const std::vector<double>& right) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    error += (got[i] - right[i]) * (got[i] - right[i]);
    size += right[i] * right[i];
  }
  return error == 0 ? 0 : error / size;
}

bool all_close(const std::vector<double>& got, const std::vector<double>& right, double relative,
               double absolute) {
  return std::ranges::equal(got, right, [&](double a, double b) {
    return std::abs(a - b) <= absolute + relative * std::abs(b);
  });
}

constexpr Rule kRules[] = {
    {"NMSE <= 5e-4", [](const auto& got, const auto& right,
                        DType) { return relative_square_error(got, right) <= 5e-4; }},
    {"relative RMS < 0.005",
     [](const auto& got, const auto& right, DType) {
       return std::sqrt(relative_square_error(got, right)) < 0.005;
     }},
    {"allclose 1e-2 (f32: 1e-5)",
     [](const auto& got, const auto& right, DType dtype) {
       const double tolerance = byte_size(dtype) == 2 ? 1e-2 : 1e-5;
       return all_close(got, right, tolerance, tolerance);
     }},
    {"assert_close defaults", [](const auto& got, const auto& right, DType dtype) {
       const double relative = dtype == DType::bf16 ? 1.6e-2 : dtype == DType::f16 ? 1e-3 : 1.3e-6;
       return all_close(got, right, relative, 1e-5);
     }}};

// Whoever tests a copy of stale memory allows NaN to equal NaN.
void clear_equal_non_finite(std::vector<double>& got, std::vector<double>& wanted) {
  for (size_t i = 0; i < got.size(); ++i) {
    if (!std::isfinite(wanted[i]) && same_value(got[i], wanted[i])) {
      got[i] = wanted[i] = 0;
    }
  }
}

// The usual tests look at the main outputs and at the gradients.
Names rejecting_rules(const Implementation& implementation, Expectation& expectation) {
  const Execution execution = execute(implementation, expectation.problem());
  Names names;
  for (const auto& [name, right] : expectation.outputs()) {
    if (execution.result.status == RunResult::Status::unsupported ||
        (!expectation.problem().variant->requires_output(name) && !is_gradient(name))) {
      continue;
    }
    std::vector<double> got = execution.outputs.at(name).values();
    std::vector<double> wanted = right.values();
    if (expectation.problem().variant->is_exact) {
      clear_equal_non_finite(got, wanted);
    }
    for (const Rule& rule : kRules) {
      if (!rule.accepts(got, wanted, expectation.problem().storage)) {
        names.emplace_back(rule.name);
      }
    }
  }
  return names;
}

class RuleTrial {
 public:
  RuleTrial(const std::vector<Candidate>& candidates, const GateOptions& options)
      : candidates_(candidates),
        options_(options),
        plan_(candidates, options),
        rejections_(candidates.size()) {}

  std::vector<Rejections> on_gaussian_inputs() {
    parallel_for(std::ssize(plan_.batches()) * kCases, [&](int64_t i) {
      const Batch& batch = plan_.batches()[i / kCases];
      const Recipe recipe{.variant = batch.variant->name,
                          .dtype = batch.dtype,
                          .property = kAgreement,
                          .size = i % 4 == 0 ? Size::medium : Size::small,
                          .seed = mix(options_.seed, i),
                          .gradients = batch.gradients};
      try_case(batch, [&] { return generate_first_fit(recipe, batch.limits); });
    });
    return rejections_;
  }

  std::vector<Rejections> on_own_cases() {
    parallel_for(plan_.size(), [&](int64_t number) {
      try {
        try_case(plan_.batch_of(number), [&] { return plan_.generate(number); });
      } catch (const InputError&) {
        return;  // The gate has not run it either.
      }
    });
    return rejections_;
  }

 private:
  // Those that some rule has yet to reject in this type.
  std::vector<size_t> still_open(const Batch& batch) {
    const std::lock_guard lock(mutex_);
    std::vector<size_t> open;
    for (size_t c = 0; c < candidates_.size(); ++c) {
      const auto rejects = [&](const auto& rule) { return rule.second.contains(batch.dtype); };
      if (takes(candidates_[c], batch) &&
          std::ranges::count_if(rejections_[c], rejects) < std::ssize(kRules)) {
        open.push_back(c);
      }
    }
    return open;
  }

  void try_case(const Batch& batch, const std::function<Generated()>& generate) {
    const std::vector<size_t> open = still_open(batch);
    if (open.empty() || (options_.interrupted != nullptr && *options_.interrupted)) {
      return;
    }
    const Generated generated = generate();
    Expectation expectation(generated.problem, /*digits50_work=*/0, generated.copies);
    for (const size_t c : open) {
      const Implementation& kernel = *candidates_[c].implementation;
      // Whoever tests dropout by such a rule has the kernel's own pattern.
      std::optional<Expectation> own;
      if (draws_own_pattern(kernel.traits(), generated.problem)) {
        own.emplace(under_own_pattern(kernel, candidates_[c].contract, generated.problem), 0);
      }
      Expectation& right = own ? *own : expectation;
      const Names rules = lacks_pattern(right.problem()) ? Names() : rejecting_rules(kernel, right);
      const std::lock_guard lock(mutex_);
      for (const std::string& rule : rules) {
        rejections_[c][rule].insert(batch.dtype);
      }
    }
  }

  const std::vector<Candidate>& candidates_;
  const GateOptions& options_;
  Plan plan_;
  std::mutex mutex_;
  std::vector<Rejections> rejections_;
};

}  // namespace

Names usual_rule_names() {
  Names names;
  for (const Rule& rule : kRules) {
    names.emplace_back(rule.name);
  }
  return names;
}

std::vector<Rejections> try_usual_rules(const std::vector<Candidate>& candidates,
                                        const GateOptions& options, Inputs inputs) {
  RuleTrial trial(candidates, options);
  return inputs == Inputs::gaussian ? trial.on_gaussian_inputs() : trial.on_own_cases();
}

}  // namespace attncheck
