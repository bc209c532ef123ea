#include "optimized/eigen/rope.h"

#include "optimized/common/operands.h"
#include "optimized/eigen/kernels.h"

namespace attncheck::eigen {
namespace {

template <class T>
void run_rope(const Problem& problem, const TensorMap& outputs) {
  const RopeOptions options = RopeOptions::from(problem.params);
  const Tensor* positions = problem.find("positions");
  for (Index b = 0; b < problem.dim("B"); ++b) {
    const Rotation<T> rotate(
        options, problem.dim("L"),
        positions != nullptr ? positions->select(0, b).values() : std::vector<double>());
    for (Index h = 0; h < problem.dim("H"); ++h) {
      Ops<T>::write(rotate(Ops<T>::read(head_of(problem.input("x"), b, h))),
                    head_of(outputs.at("out"), b, h));
    }
  }
}

}  // namespace

template <class T>
Rotation<T>::Rotation(const RopeOptions& options, Index length,
                      const std::vector<double>& positions)
    : interleaved_(options.interleaved) {
  Matrix<double> places(length, 1);
  for (Index token = 0; token < length; ++token) {
    places(token, 0) = positions.empty() ? token : positions[token];
  }
  Matrix<double> frequencies(1, options.rotary_dim / 2);
  for (Index pair = 0; pair < frequencies.cols(); ++pair) {
    frequencies(0, pair) = std::pow(options.base, -2.0 * pair / options.rotary_dim);
  }
  const Matrix<double> angles =
      Ops<double>::product(places + static_cast<double>(options.position_offset), frequencies);
  cosines_ = angles.cos().cast<T>();
  sines_ = angles.sin().cast<T>();
}

template <class T>
Matrix<T> Rotation<T>::operator()(Matrix<T> x) const {
  const Index pairs = cosines_.cols();
  const Index step = interleaved_ ? 2 : 1;
  const auto firsts = Eigen::seqN(0, pairs, step);
  const auto seconds = Eigen::seqN(interleaved_ ? 1 : pairs, pairs, step);
  const Matrix<T> a = x(Eigen::all, firsts);
  const Matrix<T> b = x(Eigen::all, seconds);
  x(Eigen::all, firsts) = a * cosines_ - b * sines_;
  x(Eigen::all, seconds) = b * cosines_ + a * sines_;
  return x;
}

template class Rotation<float>;
template class Rotation<double>;

Kernel rope_kernel() {
  return by_storage(run_rope<float>, run_rope<double>);
}

}  // namespace attncheck::eigen
