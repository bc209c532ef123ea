// Softmax's backward pass subtracts Δ = grad_out·out from each grad_out·v. A factor on Δ moves each
// row of grad.q along its mean key, which is also where Δ's own rounding leaves the grade most
// room.
#pragma once

#include <optional>
#include <span>

#include "reference/expectation.h"

namespace attncheck {

struct DeltaDrift {
  double factor;
  double allowed;  // how far rounding can move the factor from 1
};

// It costs one forward run of the oracle. Nothing for other variants.
std::optional<DeltaDrift> find_delta_drift(reference::Expectation& expectation,
                                           std::span<const double> grad_q,
                                           std::span<const double> grad_v,
                                           const Contract& contract);

}  // namespace attncheck
