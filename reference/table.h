// What the oracle knows about each variant, beside its formula.
#pragma once

#include <string_view>

#include "reference/budgets/budgets.h"

namespace attncheck::reference {

class InputExtents;

struct Entry {
  using Budget = ClosedForm (*)(const Problem&, const Precision&);

  // Roughly how many multiply-adds the formula takes.
  double (*work)(const Problem&);
  // Null where the budget comes from the ensemble.
  Budget closed_form = nullptr;
  // What reports call that budget.
  const char* kind = "closed form";
  // Null where the budgets of the gradients come from the ensemble.
  Budget of_gradients = nullptr;
  // Widens the closed form for a kernel that quantizes inside. Null where none may.
  void (*add_quantization)(const Problem&, const Precision&, const InputExtents&,
                           Allowances&) = nullptr;
  // As `closed_form` under `strict`, but it gives floors where that is much quicker. May be null.
  Budget floor = nullptr;
  bool (*gains_from_floors)(const Problem&) = nullptr;
  // As `closed_form` for each precision, from one reading of the inputs. May be null.
  std::vector<ClosedForm> (*closed_forms)(const Problem&, const std::vector<Precision>&) = nullptr;
};

const Entry& entry_for(std::string_view variant);

#define ATTNCHECK_VARIANT(name) Entry name##_entry();
#include "reference/budgets/variants.inc"

// At 50 digits, exp, tanh or sin costs about as much as this many multiply-adds.
inline constexpr double kFunctionWork = 80;

// The size of a dimension, or 0 if the problem lacks it.
double size_of(const Problem& problem, const char* dim);
// The number of elements of an input.
double count_of(const Problem& problem, const char* input);

}  // namespace attncheck::reference
