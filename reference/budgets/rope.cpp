#include <algorithm>
#include <cmath>

#include "reference/budgets/budgets.h"
#include "reference/budgets/error_model.h"
#include "reference/table.h"

namespace attncheck::reference {
namespace {

double rope_work(const Problem& problem) {
  return count_of(problem, "x") * kFunctionWork;
}

}  // namespace

ClosedForm rope_budget(const Problem& problem, const Precision& precision) {
  const ErrorModel model(problem, precision);
  const Params& params = problem.params;
  const int64_t length = problem.dim("L");
  const int64_t channels = problem.dim("D");
  const int64_t pairs = params.integer("rotary_dim") / 2;
  const bool interleaved = params.flag("interleaved");
  const auto offset = static_cast<double>(params.integer("position_offset"));
  const double log_base = std::log(params.real("base"));
  const std::vector<double> x = problem.input("x").values();
  const Tensor* given = problem.find("positions");
  const std::vector<double> positions = given ? given->values() : std::vector<double>();
  // A table entry, its product, and the sum.
  const double arithmetic = 3 * model.unit(Role::intermediate) + kFew * model.a;
  const double underflow = model.format(Role::intermediate).tiny;

  Allowance out = allowance_for(problem.output_specs[0]);
  for (int64_t c = 0; c < pairs; ++c) {
    const double log_frequency = -static_cast<double>(c) / static_cast<double>(pairs) * log_base;
    const double frequency = std::exp(log_frequency);
    // The exponent's rounding is amplified by its size; then come pow, 1/x and the product.
    const double angle_roundings = std::abs(log_frequency) + kFew;
    for (int64_t row = 0; row < std::ssize(x) / channels; ++row) {
      const int64_t t = row % length;
      const int64_t b = row / length / problem.dim("H");
      const double position = offset + (given ? positions[b * length + t] : static_cast<double>(t));
      const double angle_error = position * frequency * angle_roundings * model.a;
      const int64_t first = row * channels + (interleaved ? 2 * c : c);
      const int64_t second = first + (interleaved ? 1 : pairs);
      const double radius = std::hypot(x[first], x[second]);
      for (const int64_t i : {first, second}) {
        // Turning by a wrong angle moves a point by at most the arc, or the diameter.
        out.budget[i] =
            radius * (std::min(angle_error, 2.0) + arithmetic) + underflow * (1 + radius);
        out.sigma[i] = square(radius) * (rounding_variance(angle_error / 2) +
                                         rounding_variance(arithmetic / 2)) +
                       square(one_underflow(model.format(Role::intermediate)));
        out.magnitude[i] = radius;
      }
    }
  }
  return {{{{"out", std::move(out)}}}};
}

Entry rope_entry() {
  return {rope_work, rope_budget};
}

}  // namespace attncheck::reference
