// What the oracle knows about each variant, beside its formula.
#pragma once

#include <string_view>

#include "reference/budgets/budgets.h"

namespace attncheck::reference {

struct Entry {
  using Budget = ClosedForm (*)(const Problem&, const Precision&);

  // Roughly how many multiply-adds the formula takes.
  double (*work)(const Problem&);
  // Null for a layer, whose budget comes from the ensemble.
  Budget closed_form = nullptr;
  // What reports call that budget.
  const char* kind = "closed form";
  // Null where the budgets of the gradients come from the ensemble.
  Budget of_gradients = nullptr;
};

const Entry& entry_for(std::string_view variant);

}  // namespace attncheck::reference
