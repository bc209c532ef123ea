// From the [NAME=]FILE of --input and --output to tensors under the schemas' names.
#pragma once

#include <string>

#include "core/problem.h"
#include "tools/cli/options.h"

namespace attncheck::cli {

// Adds the files' tensors and parameters. Refuses a tensor that the case has already.
void add_loose_inputs(const Options& options, Case& gathered);

// `params` with the tensors of --captured.
Params with_captured_files(const Params& params, const Options& options);

// Those of --param, with the same.
Params fixed_params(const Options& options);

struct LooseResult {
  std::string path;
  TensorMap outputs;
  bool named;  // it is one tensor, which others may join
};

LooseResult read_loose_result(const Options& options, const Problem& problem,
                              const std::string& argument);

}  // namespace attncheck::cli
