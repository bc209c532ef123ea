// The tolerance rules in common use, to set the gate's score against.
#pragma once

#include <map>
#include <set>

#include "properties/gate/gate.h"

namespace attncheck {

Names usual_rule_names();

// For each candidate and rule, the types in which the rule rejects it on some case.
using Rejections = std::map<std::string, std::set<DType>>;

enum class Inputs { gaussian, own_cases };

std::vector<Rejections> try_usual_rules(const std::vector<Candidate>& candidates,
                                        const GateOptions& options, Inputs inputs);

}  // namespace attncheck
