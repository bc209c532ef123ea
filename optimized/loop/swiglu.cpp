#include "optimized/loop/feed_forward.h"
#include "optimized/loop/kernels.h"

namespace attncheck::loop {
namespace {

template <class T>
void run_swiglu(const Problem& problem, const TensorMap& outputs) {
  swiglu(Grid<T>(problem.input("x")), Scope(problem)).write_to(outputs.at("out"));
}

}  // namespace

Kernel swiglu_kernel() {
  return by_storage(run_swiglu<float>, run_swiglu<double>);
}

}  // namespace attncheck::loop
