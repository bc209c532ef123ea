// A least-squares fit of one number to the errors of many rows.
#pragma once

#include <optional>
#include <vector>

#include "core/contract.h"
#include "reference/error_sums.h"

namespace attncheck {

using reference::RowFit;

// With fewer, their scatter says too little about the fit's error.
inline constexpr double kLeastFittedRows = 32;

// Where products keep 20 bits or more, the grade sees far smaller faults than a fit is made for.
inline bool has_room_for_a_drift(const Precision& precision) {
  return precision[Role::operand].unit > 0x1p-20;
}

// Whether the errors are large enough for a drift to show. It needs no slopes.
bool may_hold_a_drift(const std::vector<RowFit>& rows);

struct Drift {
  double size;
  double limit;
};

// Nothing unless the fit explains the errors, and is past `allowed` by more than chance.
std::optional<Drift> fit_drift(const std::vector<RowFit>& rows, double allowed);

}  // namespace attncheck
