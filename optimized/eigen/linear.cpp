#include "optimized/eigen/linear.h"

#include <algorithm>

#include "optimized/common/operands.h"
#include "optimized/common/parallel.h"
#include "optimized/eigen/kernels.h"

namespace attncheck::eigen {
namespace {

Tensor part_at(Tensor tensor, const Shape& indices) {
  for (const int64_t index : indices) {
    tensor = tensor.select(0, index);
  }
  return tensor;
}

template <class T>
Matrix<T> features_of(const LinearOptions& options, const Matrix<T>& x) {
  const Matrix<T> shifted = x + static_cast<T>(options.offset);
  return options.elu1 ? Ops<T>::elu1(shifted) : shifted;
}

// The last column of `sums` holds the denominators.
template <class T>
Matrix<T> normalized(const LinearOptions& options, const Matrix<T>& sums) {
  const Index width = sums.cols() - 1;
  Matrix<T> numerators = sums.leftCols(width);
  const Column<T> denominators = sums.col(width);
  if (options.normalize == LinearOptions::Normalize::none) {
    return numerators;
  }
  if (options.normalize == LinearOptions::Normalize::epsilon) {
    return Ops<T>::divide_rows(numerators, denominators + static_cast<T>(options.epsilon));
  }
  const Column<bool> guarded = denominators.abs() <= static_cast<T>(kGuardThreshold);
  return guarded.replicate(1, width).select(
      T{0}, Ops<T>::divide_rows(numerators, denominators + static_cast<T>(kGuardEpsilon)));
}

template <class T>
void run_linear(const Problem& problem, const TensorMap& outputs) {
  const LinearOptions options = LinearOptions::from(problem.params);
  const Index heads = problem.dim("H");
  const double work = static_cast<double>(problem.input("q").size()) * kQueryBlock;
  parallel_for(problem.dim("B") * heads, work, [&](Index index) {
    const Shape head = {index / heads, index % heads};
    const auto input = [&](const char* name) {
      return Ops<T>::read(part_at(problem.input(name), head));
    };
    LinearState<T> state(problem.dim("D"), problem.dim("Dv"));
    state.read(problem.find("state_s"), problem.find("state_z"), head);
    Ops<T>::write(state.attend(options, input("q"), input("k"), input("v")),
                  part_at(outputs.at("out"), head));
    state.write(outputs.at("final_s"), outputs.at("final_z"), head);
  });
}

}  // namespace

template <class T>
LinearState<T>::LinearState(Index key_width, Index value_width)
    : sums_(Matrix<T>::Zero(key_width, value_width + 1)) {}

template <class T>
void LinearState<T>::read(const Tensor* s, const Tensor* z, const Shape& head) {
  if (s != nullptr) {
    sums_.leftCols(sums_.cols() - 1) = Ops<T>::read(part_at(*s, head));
  }
  if (z != nullptr) {
    sums_.rightCols(1) = Ops<T>::read(part_at(*z, head)).transpose();
  }
}

template <class T>
void LinearState<T>::write(const Tensor& s, const Tensor& z, const Shape& head) const {
  Ops<T>::write(sums_.leftCols(sums_.cols() - 1), part_at(s, head));
  Ops<T>::write(sums_.rightCols(1), part_at(z, head));
}

template <class T>
Matrix<T> LinearState<T>::attend(const LinearOptions& options, const Matrix<T>& q,
                                 const Matrix<T>& k, const Matrix<T>& v) {
  const Matrix<T> a = static_cast<T>(options.scale) * features_of(options, q);
  const Matrix<T> b = features_of(options, k);
  Matrix<T> values = Matrix<T>::Ones(v.rows(), v.cols() + 1);
  values.leftCols(v.cols()) = v;
  if (!options.causal) {
    sums_ += Ops<T>::product(b.transpose(), values);
    return normalized(options, Ops<T>::product(a, sums_));
  }
  // A block sees itself through its lower triangle, and all before it through the state.
  Matrix<T> sums(values.rows(), values.cols());
  for (Index first = 0; first < a.rows(); first += kQueryBlock) {
    const Index rows = std::min(kQueryBlock, a.rows() - first);
    const Matrix<T> own_a = a.middleRows(first, rows);
    const Matrix<T> own_b = b.middleRows(first, rows).transpose();
    const Matrix<T> own_values = values.middleRows(first, rows);
    const Flags past = band(rows, rows, -rows, 0);
    const Matrix<T> weights = Ops<T>::where(past, Ops<T>::product(own_a, own_b), 0);
    sums.middleRows(first, rows) =
        Ops<T>::product(own_a, sums_) + Ops<T>::visible_product(weights, past, own_values);
    sums_ += Ops<T>::product(own_b, own_values);
  }
  return normalized(options, sums);
}

template class LinearState<float>;
template class LinearState<double>;

Kernel linear_kernel() {
  return by_storage(run_linear<float>, run_linear<double>);
}

}  // namespace attncheck::eigen
