#include "optimized/eigen/feed_forward.h"

#include "optimized/eigen/kernels.h"

namespace attncheck::eigen {
namespace {

template <class T, class Layer>
void for_each_item(const Problem& problem, const TensorMap& outputs, const Layer& layer) {
  const Tensor& x = problem.input("x");
  const Tensor& out = outputs.at("out");
  if (x.rank() < 3) {
    Ops<T>::write(layer(Ops<T>::read(x)), out);
    return;
  }
  for (Index b = 0; b < x.dim(0); ++b) {
    Ops<T>::write(layer(Ops<T>::read(x.select(0, b))), out.select(0, b));
  }
}

template <class T>
void run_rmsnorm(const Problem& problem, const TensorMap& outputs) {
  for_each_item<T>(problem, outputs, [&](const Matrix<T>& x) {
    return rmsnorm(x, problem.input("weight"), problem.params.real("epsilon"));
  });
}

template <class T>
void run_swiglu(const Problem& problem, const TensorMap& outputs) {
  for_each_item<T>(problem, outputs, [&](const Matrix<T>& x) { return swiglu(x, Scope(problem)); });
}

}  // namespace

template <class T>
Matrix<T> rmsnorm(const Matrix<T>& x, const Tensor& weight, double epsilon) {
  const Matrix<T> gains = Ops<T>::read(weight);
  return Ops<T>::divide_by_rms(x, epsilon).rowwise() * gains.row(0);
}

template <class T>
Matrix<T> swiglu(const Matrix<T>& x, const Scope& weights) {
  const Matrix<T> gate = Ops<T>::project(x, Ops<T>::read(weights["gate_proj.weight"]));
  const Matrix<T> up = Ops<T>::project(x, Ops<T>::read(weights["up_proj.weight"]));
  return Ops<T>::project(gate * Ops<T>::sigmoid(gate) * up,
                         Ops<T>::read(weights["down_proj.weight"]));
}

template Matrix<float> rmsnorm(const Matrix<float>&, const Tensor&, double);
template Matrix<double> rmsnorm(const Matrix<double>&, const Tensor&, double);
template Matrix<float> swiglu(const Matrix<float>&, const Scope&);
template Matrix<double> swiglu(const Matrix<double>&, const Scope&);

Kernel rmsnorm_kernel() {
  return by_storage(run_rmsnorm<float>, run_rmsnorm<double>);
}

Kernel swiglu_kernel() {
  return by_storage(run_swiglu<float>, run_swiglu<double>);
}

}  // namespace attncheck::eigen
