// Dropout in softmax's budgets. A row under dropout is a plain row whose values are each multiplied
// by 0 or by 1/(1 − dropout_p), so the weights and their errors stay as they are.
#pragma once

#include <vector>

#include "core/weighting.h"
#include "reference/budgets/softmax_model.h"

namespace attncheck::reference {

// 1 without dropout.
inline double dropout_gain(const Problem& problem) {
  return 1 / (1 - dropout_rate(problem.params));
}

// The relative error that the gain adds to a weight. 1 − dropout_p, its inverse and the product are
// each rounded, and so is dropout_p itself, whose error the subtraction magnifies.
inline double dropout_rounding(const Problem& problem, const ErrorModel& model) {
  if (dropout_rate(problem.params) == 0) {
    return 0;
  }
  return 3 * model.unit(Role::intermediate) + model.u * (2 + dropout_gain(problem));
}

// The pattern of a panel of queries.
class DropoutRows {
 public:
  DropoutRows(const Problem& problem, const QueryRows& rows)
      : gain(dropout_gain(problem)), keys_(problem.dim("Lk")) {
    if (const Tensor* keep = pattern_of(problem)) {
      keep_ = rows.of(*keep).values<float>();
    }
  }

  bool any() const { return !keep_.empty(); }

  double factor(int64_t i, int64_t j) const {
    return !any() || keep_[i * keys_ + j] != 0 ? gain : 0;
  }

  const double gain;

 private:
  int64_t keys_;
  std::vector<float> keep_;
};

}  // namespace attncheck::reference
