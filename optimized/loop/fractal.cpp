#include "optimized/loop/fractal.h"

#include <numbers>

#include "optimized/common/parallel.h"
#include "optimized/loop/kernels.h"
#include "optimized/loop/linear.h"

namespace attncheck::loop {
namespace {

template <class T>
std::vector<T> softmax_of(std::vector<T> logits) {
  const T highest = *std::max_element(logits.begin(), logits.end());
  T total = 0;
  for (T& logit : logits) {
    logit = std::exp(logit - highest);
    total += logit;
  }
  for (T& logit : logits) {
    logit /= total;
  }
  return logits;
}

template <class T>
void run_fractal(const Problem& problem, const TensorMap& outputs) {
  const Fractal<T> layer(Scope(problem), problem.params);
  const Tensor& x = problem.input("x");
  const int64_t batch = problem.dim("B");
  const int64_t z_size = problem.dim("N") * problem.dim("C");
  const int64_t s_size = z_size * problem.dim("D");
  std::vector<T> s = values_or<T>(problem.find("state_s"), batch * s_size, 0);
  std::vector<T> z = values_or<T>(problem.find("state_z"), batch * z_size, 0);
  parallel_for(batch, static_cast<double>(x.size()) * x.dim(-1), [&](int64_t b) {
    layer(Grid<T>(x.select(0, b)), &s[b * s_size], &z[b * z_size])
        .write_to(outputs.at("out").select(0, b));
  });
  outputs.at("final_s").assign(s);
  outputs.at("final_z").assign(z);
}

}  // namespace

template <class T>
Fractal<T>::Fractal(const Scope& weights, const Params& params)
    : heads_(params.integer("heads")),
      biases_(weights["b_qkv"]),
      level_shares_(softmax_of(weights["level_logits"].values<T>())) {
  for (int index = 0; index < 3; ++index) {
    weights_.emplace_back(weights["w_qkv"].select(0, index).swap_axes(0, 1));
  }
  weights_.emplace_back(weights["w_out"].swap_axes(0, 1));
  biases_.append(Grid<T>(weights["b_out"]));
  if (const Tensor* offsets = weights.find("level_offsets")) {
    level_offsets_ = offsets->values();
    return;
  }
  for (size_t level = 0; level < level_shares_.size(); ++level) {
    level_offsets_.push_back(std::pow(std::numbers::phi, -2.0 * level));
  }
}

template <class T>
Grid<T> Fractal<T>::projection(const Grid<T>& x, int64_t index) const {
  Grid<T> y = project(x, weights_[index]);
  y.add_to_rows(biases_[index]);
  return y;
}

template <class T>
Grid<T> Fractal<T>::operator()(const Grid<T>& x, T* s, T* z) const {
  const int64_t width = x.columns / heads_;
  const Grid<T> q = projection(x, 0);
  const Grid<T> k = projection(x, 1);
  const Grid<T> v = projection(x, 2);
  Grid<T> joined(x.rows, x.columns);
  for (int64_t level = 0; level < std::ssize(level_shares_); ++level) {
    const LinearOptions options{.offset = level_offsets_[level]};
    for (int64_t h = 0; h < heads_; ++h) {
      const int64_t first = (level * heads_ + h) * width;
      const Grid<T> y = linear_attention(options, q.head(h, width), k.head(h, width),
                                         v.head(h, width), s + first * width, z + first);
      for (int64_t token = 0; token < x.rows; ++token) {
        add_scaled(joined[token] + h * width, level_shares_[level], y[token], width);
      }
    }
  }
  return projection(joined, 3);
}

template <class T>
Grid<T> Fractal<T>::operator()(const Grid<T>& x) const {
  std::vector<T> z(level_shares_.size() * x.columns);
  std::vector<T> s(z.size() * (x.columns / heads_));
  return (*this)(x, s.data(), z.data());
}

template class Fractal<float>;
template class Fractal<double>;

Kernel fractal_kernel() {
  return by_storage(run_fractal<float>, run_fractal<double>);
}

}  // namespace attncheck::loop
