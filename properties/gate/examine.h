// All checks of one case, on every implementation.
#pragma once

#include <string>
#include <vector>

#include "properties/checks/trial.h"

namespace attncheck {

struct Candidate {
  ImplementationPtr implementation;
  Contract contract;
  std::vector<DType> dtypes = {};  // empty for all that the run has
  Names required = {};             // optional promises that fail the gate
  bool gradients_only = false;
  bool presented_only = false;
  bool specialties_only = false;
  bool quantizers_cases_only = false;

  const std::string& name() const { return implementation->name(); }
};

struct CheckResult {
  std::string property;
  Outcome outcome;
  std::string symptom = {};
  std::string message = {};

  bool violated() const { return outcome == Outcome::fail || outcome == Outcome::finding; }
};

// What a kernel that draws a dropout pattern was judged against.
struct OwnPattern {
  Problem problem;  // with that pattern as `keep`
  std::string oracle;
};

struct Examination {
  std::vector<CheckResult> checks;  // the most telling violation first
  Judgement judgement;
  TensorMap outputs;
  bool declined = false;  // it was skipped, as follows from what the kernel has declared
  bool clean = true;  // the first run changed no input, and wrote all of its outputs and no more
  std::optional<OwnPattern> own_pattern = {};

  const CheckResult* violation() const;
  const CheckResult* violation_of(std::string_view property) const;
};

struct ExamineOptions {
  std::string property;  // the one that the case was made for
  bool graded = false;
  Names named = {};  // if any, only these are reported
  bool find_tightest = true;
  bool cross_check = true;  // the candidates are compared with each other
};

// One examination for each candidate, in order.
std::vector<Examination> examine(Subject& subject, const std::vector<const Candidate*>& candidates,
                                 const ExamineOptions& examine_options);

}  // namespace attncheck
