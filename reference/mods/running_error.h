// A score_mod in f64, with how far a kernel's own result can be from it after each step.
#pragma once

#include <span>
#include <vector>

#include "reference/budgets/error_model.h"
#include "reference/mods/exact_steps.h"

namespace attncheck::reference {

// What a contract allows the steps of an expression. By default, nothing.
struct StepRounding {
  double plain = 0;   // the relative error of plain arithmetic
  double stored = 0;  // and of storing a score
  double tanh = 0;
  double tiny = 0;
  double largest = INFINITY;

  StepRounding() = default;
  explicit StepRounding(const ErrorModel& model);
};

class RunningError {
 public:
  // Of the steps that `roots` need.
  RunningError(const expressions::Expression& expression, const std::vector<int>& roots,
               const StepRounding& rounding);

  // One query against the keys from the position's own on.
  void evaluate(const expressions::Position& first, std::span<const Rounded> scores);

  const Rounded& at(int step, int64_t key) const { return values_.at(step, key); }

 private:
  const expressions::Expression& expression_;
  std::vector<int> order_;
  StepRounding rounding_;
  ExactSteps exact_;
  StepValues<Rounded> values_;
};

// Whether it has a step that is coarser than plain arithmetic, and may err to one side throughout.
bool rounds_coarsely(const expressions::Expression& expression, const ErrorModel& model);

}  // namespace attncheck::reference
