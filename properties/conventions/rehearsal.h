// A short run of the gate under what was found. It settles the contract, and meets the faults that
// plain cases do not.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "properties/conventions/samples.h"

namespace attncheck::conventions {

struct Rehearsal {
  Contract contract;  // the kernel's own, or one that the gate has advised, or a tighter one
  bool is_looser = false;
  bool is_tighter = false;
  std::optional<std::string> tightest = {};  // named contract that all cases met
  std::vector<Failure> failures = {};        // under `contract`
  std::string obstacle = {};                 // to a verdict
  int64_t cases = 0;
};

// Its cases are little larger than `first`.
Rehearsal rehearse(const Sampler& sampler, const Dims& first, const OptionList& options);

// How much a looser contract lets pass, going by one of the sampler's cases in each type.
std::string cost_of(const Contract& looser, const Sampler& sampler, const Params& conventions);

}  // namespace attncheck::conventions
