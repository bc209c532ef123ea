#include "selftest/faults/kernels.h"
#include "selftest/faults/layers.h"

namespace attncheck::faults {

void run_rmsnorm(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  const float epsilon = quirks.has(Fault::epsilon_ignored) ? 1e-6 : problem.params.real("epsilon");
  Matrix unit = unit_rms(Matrix(problem.input("x")), epsilon, quirks);
  store(outputs.at("out"), scale_channels(std::move(unit), Matrix(problem.input("weight")), quirks),
        quirks);
}

}  // namespace attncheck::faults
