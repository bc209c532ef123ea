#include "judge/delta_drift.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "core/weighting.h"
#include "judge/repeats.h"
#include "reference/budgets/error_model.h"

namespace attncheck {
namespace {

// The weights behind `out`, and `out` itself, may be truncated.
constexpr double kRoundingsOfDelta = 2;

// Weights that the backward pass recomputes with a common error act as a factor on Δ does. They
// show in grad.v too, which has no Δ, so this many times its relative error is allowed as well.
constexpr double kRoomForWeights = 2;

double relative_error(std::span<const double> got, const std::vector<double>& expected) {
  double errors = 0;
  double sizes = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    errors += reference::square(got[i] - expected[i]);
    sizes += reference::square(expected[i]);
  }
  return std::sqrt(errors / sizes);
}

std::vector<double> mean_keys_of(const Problem& problem) {
  reference::Expectation on_keys(with_keys_as_values(problem), /*digits50_work=*/0);
  return on_keys.outputs().at("out").values();
}

// Without `mean_keys`, only the errors are summed.
std::vector<RowFit> fit_gradient_rows(reference::Expectation& expectation,
                                      std::span<const double> grad_q, const Contract& contract,
                                      const std::vector<double>& mean_keys) {
  const Problem& problem = expectation.problem();
  const std::vector<double>& sigma = expectation.allowances(contract).outputs.at("grad.q").sigma;
  const auto* expected = reinterpret_cast<const double*>(expectation.outputs().at("grad.q").data());
  const auto* out = reinterpret_cast<const double*>(expectation.outputs().at("out").data());
  const std::vector<double> grad_out = problem.input(kGradOut).values();
  const int64_t d = problem.dim("D");
  const int64_t dv = problem.dim("Dv");
  const double scale = problem.params.real("scale");
  std::vector<RowFit> rows(grad_q.size() / d);
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    const double delta =
        std::inner_product(out + row * dv, out + (row + 1) * dv, grad_out.begin() + row * dv, 0.0);
    for (int64_t i = row * d; i < (row + 1) * d; ++i) {
      if (sigma[i] > 0) {
        const double slope = mean_keys.empty() ? 0 : -scale * delta * mean_keys[i];
        rows[row].add((grad_q[i] - expected[i]) / sigma[i], slope / sigma[i]);
      }
    }
  }
  return rows;
}

}  // namespace

Problem with_keys_as_values(const Problem& problem) {
  Case on_keys = without_dropout(problem.forward());
  on_keys.inputs["v"] = problem.input("k");
  return validate(on_keys);
}

std::optional<DeltaDrift> fit_delta_drift(
    const Precision& precision, const std::function<std::vector<RowFit>(bool with_slopes)>& fits,
    const std::function<double()>& error_of_grad_v) {
  if (!may_hold_a_drift(fits(/*with_slopes=*/false))) {
    return std::nullopt;
  }
  const double allowed =
      kRoundingsOfDelta * precision[Role::operand].unit + kRoomForWeights * error_of_grad_v();
  const auto drift = fit_drift(fits(/*with_slopes=*/true), allowed);
  return drift ? std::optional(DeltaDrift{1 + drift->size, drift->limit}) : std::nullopt;
}

std::optional<DeltaDrift> find_delta_drift(reference::Expectation& expectation,
                                           std::span<const double> grad_q,
                                           std::span<const double> grad_v,
                                           const Contract& contract) {
  const Problem& problem = expectation.problem();
  if (problem.variant->name != "softmax" || has_sigmoid_weights(problem.params) || grad_q.empty()) {
    return std::nullopt;
  }
  const Precision precision = contract.for_storage(problem.storage);
  const auto fits = [&](bool with_slopes) {
    return fit_gradient_rows(expectation, grad_q, contract,
                             with_slopes ? mean_keys_of(problem) : std::vector<double>());
  };
  const auto drift = fit_delta_drift(precision, fits, [&] {
    return relative_error(grad_v, expectation.outputs().at("grad.v").values());
  });
  return drift && find_repeats(problem, problem.output_spec("grad.q"), precision) ? std::nullopt
                                                                                  : drift;
}

}  // namespace attncheck
