#pragma once

#include "core/expressions/expression.h"

namespace attncheck::reference {

// A score_mod with further steps for its derivative by the score. They are those that autograd
// takes, such as 1 − tanh², so their running error covers a backward pass.
struct Differentiated {
  explicit Differentiated(const expressions::Expression& score_mod);

  expressions::Expression expression;
  int slope = 0;  // the step that holds it
};

}  // namespace attncheck::reference
