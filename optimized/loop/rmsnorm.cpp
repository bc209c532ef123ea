#include "optimized/loop/feed_forward.h"
#include "optimized/loop/kernels.h"

namespace attncheck::loop {
namespace {

template <class T>
void run_rmsnorm(const Problem& problem, const TensorMap& outputs) {
  rmsnorm(Grid<T>(problem.input("x")), problem.input("weight"), problem.params.real("epsilon"))
      .write_to(outputs.at("out"));
}

}  // namespace

Kernel rmsnorm_kernel() {
  return by_storage(run_rmsnorm<float>, run_rmsnorm<double>);
}

}  // namespace attncheck::loop
