#include "optimized/common/operands.h"
#include "optimized/common/rope_turns.h"
#include "optimized/loop/grid.h"
#include "optimized/loop/kernels.h"

namespace attncheck::loop {
namespace {

template <class T>
void run_rope(const Problem& problem, const TensorMap& outputs) {
  const RopeOptions options = RopeOptions::from(problem.params);
  const RopeTurns turns(problem);
  const int64_t length = problem.dim("L");
  const int64_t heads = problem.dim("H");
  std::vector<double> cosines(options.rotary_dim);
  std::vector<double> sines(options.rotary_dim);
  Grid<T> x(problem.input("x"));
  for (int64_t b = 0; b < problem.dim("B"); ++b) {
    for (int64_t token = 0; token < length; ++token) {
      turns.fill(b, token, cosines.data(), sines.data());
      for (int64_t h = 0; h < heads; ++h) {
        apply_turns(options, cosines.data(), sines.data(), x[(b * heads + h) * length + token]);
      }
    }
  }
  x.write_to(outputs.at("out"));
}

}  // namespace

Kernel rope_kernel() {
  return by_storage(run_rope<float>, run_rope<double>);
}

}  // namespace attncheck::loop
