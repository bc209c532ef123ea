// A result against answers and budgets that were sampled elsewhere, from a user's own function.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "reference/allowance.h"
#include "reports/report.h"

namespace attncheck {

struct SampledOutput {
  std::string name;
  DType dtype;  // that the kernel gave it in
  Shape shape;
  std::span<const double> got;
  std::span<const double> expected;
  reference::Allowance allowance;
};

// A failure's symptom is the output's name, and its reason says where the wrong elements lie.
Judgement judge_sampled(const std::vector<SampledOutput>& outputs, bool graded);

}  // namespace attncheck
