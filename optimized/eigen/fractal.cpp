#include "optimized/eigen/fractal.h"

#include "optimized/common/parallel.h"
#include "optimized/eigen/kernels.h"

namespace attncheck::eigen {
namespace {

std::vector<double> offsets_of(const Scope& weights) {
  if (const Tensor* given = weights.find("level_offsets")) {
    return given->values();
  }
  const double golden_ratio_squared = (3 + std::sqrt(5.0)) / 2;
  std::vector<double> offsets(weights["level_logits"].size());
  for (size_t level = 0; level < offsets.size(); ++level) {
    offsets[level] = 1 / std::pow(golden_ratio_squared, level);
  }
  return offsets;
}

template <class T>
void run_fractal(const Problem& problem, const TensorMap& outputs) {
  const Fractal<T> layer(Scope(problem), problem.params);
  const Tensor& x = problem.input("x");
  const Index heads = problem.dim("H");
  parallel_for(problem.dim("B"), static_cast<double>(x.size()) * x.dim(-1), [&](Index b) {
    std::vector<LinearState<T>> states = layer.zero_states();
    for (Index i = 0; i < std::ssize(states); ++i) {
      states[i].read(problem.find("state_s"), problem.find("state_z"), {b, i / heads, i % heads});
    }
    Ops<T>::write(layer(Ops<T>::read(x.select(0, b)), states), outputs.at("out").select(0, b));
    for (Index i = 0; i < std::ssize(states); ++i) {
      states[i].write(outputs.at("final_s"), outputs.at("final_z"), {b, i / heads, i % heads});
    }
  });
}

}  // namespace

template <class T>
Fractal<T>::Fractal(const Scope& weights, const Params& params)
    : heads_(params.integer("heads")),
      out_weight_(Ops<T>::read(weights["w_out"])),
      out_bias_(Ops<T>::read(weights["b_out"])),
      level_shares_(Ops<T>::softmax_rows(Ops<T>::read(weights["level_logits"]))),
      level_offsets_(offsets_of(weights)) {
  const Index channels = out_weight_.cols();
  qkv_weight_ = Ops<T>::read(weights["w_qkv"].swap_axes(0, 1).reshape({channels, 3 * channels}));
  qkv_bias_ = Ops<T>::read(weights["b_qkv"].reshape({3 * channels}));
}

template <class T>
std::vector<LinearState<T>> Fractal<T>::zero_states() const {
  const Index width = out_weight_.cols() / heads_;
  return std::vector<LinearState<T>>(level_offsets_.size() * heads_, {width, width});
}

template <class T>
Matrix<T> Fractal<T>::operator()(const Matrix<T>& x, std::vector<LinearState<T>>& states) const {
  const Index width = x.cols() / heads_;
  const Matrix<T> qkv = Ops<T>::add_to_rows(Ops<T>::product(x, qkv_weight_), qkv_bias_);
  Matrix<T> joined = Matrix<T>::Zero(x.rows(), x.cols());
  for (Index h = 0; h < heads_; ++h) {
    const Matrix<T> q = qkv.middleCols(h * width, width);
    const Matrix<T> k = qkv.middleCols((heads_ + h) * width, width);
    const Matrix<T> v = qkv.middleCols((2 * heads_ + h) * width, width);
    for (Index level = 0; level < level_shares_.cols(); ++level) {
      const LinearOptions options{.offset = level_offsets_[level]};
      joined.middleCols(h * width, width) +=
          level_shares_(0, level) * states[level * heads_ + h].attend(options, q, k, v);
    }
  }
  return Ops<T>::add_to_rows(Ops<T>::product(joined, out_weight_), out_bias_);
}

template <class T>
Matrix<T> Fractal<T>::operator()(const Matrix<T>& x) const {
  std::vector<LinearState<T>> states = zero_states();
  return (*this)(x, states);
}

template class Fractal<float>;
template class Fractal<double>;

Kernel fractal_kernel() {
  return by_storage(run_fractal<float>, run_fractal<double>);
}

}  // namespace attncheck::eigen
