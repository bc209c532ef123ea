// The tensors that an expression reads. They travel with the parameters, and no kernel gets them.
#pragma once

#include <string_view>
#include <vector>

#include "core/params.h"
#include "core/tensor.h"

namespace attncheck {

// Of their names in a case file.
inline constexpr std::string_view kCapturedPrefix = "captured.";

// Over all of a case's. That is 128 MiB in f64, and a bias for each pair of 4,096 tokens.
inline constexpr int64_t kMostCapturedElements = int64_t{1} << 24;

struct CapturedTensor {
  Tensor tensor;
  std::vector<double> values;  // row-major
  double least;
  double most;
};

// Refuses a name that the parameters have already, and tensors past the limit.
Params with_captured_tensors(const Params& params, const TensorMap& tensors);

// The same for those of `tensors` whose names have the prefix. It takes them out.
Params with_captured_from(const Params& params, TensorMap& tensors);

}  // namespace attncheck
