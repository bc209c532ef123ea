// From the cases that failed to a short list of faults, each small, diagnosed and saved.
#pragma once

#include <map>
#include <set>
#include <tuple>

#include "properties/gate/plan.h"

namespace attncheck {

// Violations that look alike.
struct Group {
  size_t candidate;
  std::string variant;
  std::string property;
  std::string symptom;
  bool fails_gate;

  auto operator<=>(const Group&) const = default;
};

struct FailedCase {
  int64_t number;  // of the case
  std::string message;

  auto operator<=>(const FailedCase&) const = default;
};

using FailedCases = std::map<Group, std::set<FailedCase>>;

std::vector<Failure> explain(const FailedCases& failed_cases, const Plan& plan,
                             const std::vector<Candidate>& candidates, const GateOptions& options);

}  // namespace attncheck
