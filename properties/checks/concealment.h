// The shape of most exact properties: some input elements are changed, and the outputs that cannot
// see them must stay. Which outputs those are is read off the reference, by planting NaN.
#pragma once

#include <string>
#include <vector>

#include "core/slicing.h"
#include "properties/checks/trial.h"

namespace attncheck {

struct Concealment {
  std::string what;   // such as "tokens from 5 on"
  TensorMap regions;  // by input, true where it is changed
};

// The range of one dimension, in every activation that has it.
Concealment conceal_range(const Problem& problem, const std::string& dim, Range range,
                          std::string what);

// The tokens after a cut, and keys that a mask, a window or a length may hide.
std::vector<Concealment> conceal_future(const Subject& subject);
std::vector<Concealment> conceal_keys(const Subject& subject);

// Those, and absent cells.
std::vector<Concealment> everything_hidden(const Subject& subject);

// By output, the elements that do not read the concealed ones, as the claim of `property` has it.
using Protected = std::map<std::string, std::vector<bool>>;
Protected protected_outputs(const Problem& problem, const Concealment& concealment,
                            std::string_view property);

enum class Demand {
  values_exact,  // changing values moves no bit; changing the rest stays inside the budget
  all_exact,     // no change moves a bit
  within_budget,
  tolerates_nan,  // NaN and Inf there stay inside the budget
};

// The outputs are protected as the variant's claim of `property` says, whatever the case's own
// parameters are. That is what lets --property force a property on them.
Check unaffected_by(Subject& subject, const std::vector<Concealment>& concealments,
                    std::string_view property, Demand demand);

}  // namespace attncheck
