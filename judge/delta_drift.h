// Softmax's backward pass subtracts Δ = grad_out·out from each grad_out·v. A factor on Δ moves each
// row of grad.q along its mean key, which is also where Δ's own rounding leaves the grade most
// room.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "judge/drift_fit.h"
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

// Its `out` is Σ p·k for each query.
Problem with_keys_as_values(const Problem& problem);

// The same from sums over each row of grad.q, and the relative error of grad.v. It does not know of
// repeats in the inputs, which excuse a drift.
std::optional<DeltaDrift> fit_delta_drift(
    const Precision& precision, const std::function<std::vector<RowFit>(bool with_slopes)>& fits,
    const std::function<double()>& error_of_grad_v);

}  // namespace attncheck
