// What the oracle knows about each variant, beside its formula.
#pragma once

#include <string_view>

#include "reference/budgets/budgets.h"

namespace attncheck::reference {

struct Entry {
  // Roughly how many multiply-adds the formula takes.
  double (*work)(const Problem&);
  // Null for a layer, whose budget comes from the ensemble.
  ClosedForm (*closed_form)(const Problem&, const Precision&) = nullptr;
  // What reports call that budget.
  const char* kind = "closed form";
};

const Entry& entry_for(std::string_view variant);

}  // namespace attncheck::reference
