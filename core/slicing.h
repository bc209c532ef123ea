// Cutting a problem's tensors along a named dimension.
#pragma once

#include <string_view>

#include "core/problem.h"

namespace attncheck {

// [begin, end)
struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

// A view, cut on the axis named `dim`. A tensor that lacks it, or broadcasts along it, stays whole.
Tensor slice_along(const TensorSpec& spec, const Tensor& tensor, std::string_view dim, Range range);

// Cuts every input of `target`, whose tensors have the axes of `problem`'s.
void slice_inputs(const Problem& problem, std::string_view dim, Range range, TensorMap& target);

// The problem with one dimension cut down, on views of its inputs.
Problem slice_problem(Problem problem, const std::string& dim, Range range);

}  // namespace attncheck
