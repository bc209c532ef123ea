#include "optimized/loop/rope.h"

#include "optimized/common/operands.h"
#include "optimized/loop/grid.h"
#include "optimized/loop/kernels.h"

namespace attncheck::loop {
namespace {

template <class T>
void run_rope(const Problem& problem, const TensorMap& outputs) {
  const RopeOptions options = RopeOptions::from(problem.params);
  const int64_t length = problem.dim("L");
  const int64_t rows_per_item = problem.dim("H") * length;
  const std::vector<double> positions = values_or<double>(problem.find("positions"), 0, 0);
  Grid<T> x(problem.input("x"));
  for (int64_t row = 0; row < x.rows; ++row) {
    const int64_t token = row % length;
    const double position =
        positions.empty() ? token : positions[row / rows_per_item * length + token];
    rotate(options, position, x[row]);
  }
  x.write_to(outputs.at("out"));
}

}  // namespace

Kernel rope_kernel() {
  return by_storage(run_rope<float>, run_rope<double>);
}

}  // namespace attncheck::loop
