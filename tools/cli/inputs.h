// From a case file or loose tensors, and the options that change them, to problems and results.
#pragma once

#include <vector>

#include "properties/comparison.h"
#include "tools/cli/options.h"

namespace attncheck::cli {

// One problem for each storage type in --dtype, or the case as it is.
std::vector<Problem> load_problems(const Options& options);
std::vector<Problem> problems_of(const Options& options, Case gathered);

Contract contract_for_results(const Options& options);

// Each FILE is one result. Consecutive NAME=FILE items make one, until a name repeats.
std::vector<SavedResult> load_results(const Options& options, const Problem& problem);

// The outputs in the order of axes that --layout gives, or from it.
TensorMap convert_layout(const Options& options, const Problem& problem, const TensorMap& outputs);
// From it. Refuses an output that would fit in the other order.
TensorMap read_in_layout(const Options& options, const Problem& problem, const TensorMap& saved);

}  // namespace attncheck::cli
