// The judge of exact variants, in which no bit may differ.
#pragma once

#include <optional>
#include <string>

#include "core/problem.h"
#include "reports/report.h"

namespace attncheck {

struct BitDifference {
  Shape first;
  int64_t count;
};

// A result that was saved in another type is compared by value and by the sign of each zero, since
// a conversion need not keep a NaN's payload.
std::optional<BitDifference> compare_bits(const Tensor& got, const Tensor& expected);

// `got` has every output of the problem.
Judgement judge_bits(const Problem& problem, const TensorMap& got, const TensorMap& expected);

}  // namespace attncheck
