#include "optimized/eigen/feed_forward.h"
#include "optimized/eigen/kernels.h"

namespace attncheck::eigen {
namespace {

template <class T>
void run_rmsnorm(const Problem& problem, const TensorMap& outputs) {
  for_each_item<T>(problem, outputs, [&](const Matrix<T>& x) {
    return rmsnorm(x, problem.input("weight"), problem.params.real("epsilon"));
  });
}

}  // namespace

template <class T>
Matrix<T> rmsnorm(const Matrix<T>& x, const Tensor& weight, double epsilon) {
  const Matrix<T> gains = Ops<T>::read(weight);
  return Ops<T>::divide_by_rms(x, epsilon).rowwise() * gains.row(0);
}

template Matrix<float> rmsnorm(const Matrix<float>&, const Tensor&, double);
template Matrix<double> rmsnorm(const Matrix<double>&, const Tensor&, double);

Kernel rmsnorm_kernel() {
  return by_storage(run_rmsnorm<float>, run_rmsnorm<double>);
}

}  // namespace attncheck::eigen
