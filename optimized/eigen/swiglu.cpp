#include "optimized/eigen/feed_forward.h"
#include "optimized/eigen/kernels.h"

namespace attncheck::eigen {
namespace {

template <class T>
void run_swiglu(const Problem& problem, const TensorMap& outputs) {
  for_each_item<T>(problem, outputs, [&](const Matrix<T>& x) { return swiglu(x, Scope(problem)); });
}

}  // namespace

template <class T>
Matrix<T> swiglu(const Matrix<T>& x, const Scope& weights) {
  const Matrix<T> gate = Ops<T>::project(x, Ops<T>::read(weights["gate_proj.weight"]));
  const Matrix<T> up = Ops<T>::project(x, Ops<T>::read(weights["up_proj.weight"]));
  return Ops<T>::project(gate * Ops<T>::sigmoid(gate) * up,
                         Ops<T>::read(weights["down_proj.weight"]));
}

template Matrix<float> swiglu(const Matrix<float>&, const Scope&);
template Matrix<double> swiglu(const Matrix<double>&, const Scope&);

Kernel swiglu_kernel() {
  return by_storage(run_swiglu<float>, run_swiglu<double>);
}

}  // namespace attncheck::eigen
