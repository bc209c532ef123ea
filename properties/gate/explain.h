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

struct Sighting {
  int64_t number;  // of the case
  std::string message;

  auto operator<=>(const Sighting&) const = default;
};

using Sightings = std::map<Group, std::set<Sighting>>;

std::vector<Failure> explain(const Sightings& sightings, const Plan& plan,
                             const std::vector<Candidate>& candidates, const GateOptions& options);

}  // namespace attncheck
