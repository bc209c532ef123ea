#include "reference/empty_rows.h"

#include <algorithm>

#include "core/weighting.h"

namespace attncheck::reference {
namespace {

void set_budget(Allowance& allowance, int64_t first, int64_t count, double budget) {
  std::fill_n(allowance.budget.begin() + first, count, budget);
  std::fill_n(allowance.sigma.begin() + first, count, 0);
}

bool sends_gradient_back(const Problem& problem, const std::vector<bool>& empty) {
  const std::vector<double> grad_out = problem.input(kGradOut).values();
  const int64_t width = problem.output_specs[0].row_width();
  for (int64_t i = 0; i < std::ssize(grad_out); ++i) {
    if (empty[i / width] && grad_out[i] != 0) {
      return true;
    }
  }
  return false;
}

}  // namespace

bool frees_empty_rows(const Problem& problem) {
  // Sigmoid weights have no sum, and so no 0/0 to excuse.
  return problem.params.has("empty_rows") && problem.params.word("empty_rows") == "any" &&
         !has_sigmoid_weights(problem.params);
}

std::vector<bool> empty_rows_in(const TensorMap& expected) {
  std::vector<bool> empty;
  for (const double lse : expected.at("lse").values()) {
    empty.push_back(std::isinf(lse));
  }
  return empty;
}

void free_empty_rows(const Problem& problem, const TensorMap& expected, Allowances& allowances) {
  if (!frees_empty_rows(problem)) {
    return;
  }
  const std::vector<bool> empty = empty_rows_in(expected);
  const int64_t width = problem.output_specs[0].row_width();
  for (int64_t row = 0; row < std::ssize(empty); ++row) {
    if (empty[row]) {
      set_budget(allowances.outputs.at("out"), row * width, width, kAnyFinite);
      set_budget(allowances.outputs.at("lse"), row, 1, kUnjudged);
    }
  }
  if (problem.has_gradients() && sends_gradient_back(problem, empty)) {
    for (auto& [name, allowance] : allowances.outputs) {
      if (is_gradient(name)) {
        set_budget(allowance, 0, std::ssize(allowance.budget), kUnjudged);
      }
    }
  }
}

}  // namespace attncheck::reference
