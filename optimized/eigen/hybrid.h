#pragma once

#include <functional>

#include "optimized/common/operands.h"
#include "optimized/common/options.h"
#include "optimized/common/parallel.h"
#include "optimized/eigen/matrix.h"

namespace attncheck::eigen {

// One head's mask, keys and values. The past comes first, and a call fills the last L rows.
template <class T>
struct HeadContext {
  Matrix<T> keys;
  Matrix<T> values;
  Plane<uint8_t> mask;
};

template <class T>
class Hybrid {
 public:
  Hybrid(const Scope& weights, const Params& params);

  std::vector<HeadContext<T>> blank_contexts(Index key_count) const;

  // One sequence.
  Matrix<T> operator()(const Matrix<T>& x, std::vector<HeadContext<T>>& contexts) const;
  Matrix<T> operator()(const Matrix<T>& x) const;

 private:
  Matrix<T> blend(const Matrix<T>& q, const HeadContext<T>& context, const Matrix<T>& route) const;

  HybridOptions options_;
  Matrix<T> in_weight_;  // [C,3C+H]: q, k, v and the router
  Matrix<T> out_weight_;
  Matrix<T> router_bias_;
};

template <class T>
using Layer = std::function<Matrix<T>(const Matrix<T>&, std::vector<HeadContext<T>>&)>;

// Runs `layer`, which holds `attention`, on each batch item with its past and its mask.
template <class T>
void run_in_context(const Problem& problem, const TensorMap& outputs, const Hybrid<T>& attention,
                    const Layer<T>& layer) {
  const Tensor& x = problem.input("x");
  const Index past = problem.dim("P");
  const Planes<uint8_t> mask(problem.find("mask"));
  const double work = static_cast<double>(x.size()) * (x.dim(-1) + problem.dim("P+L"));
  parallel_for(problem.dim("B"), work, [&](Index b) {
    std::vector<HeadContext<T>> contexts = attention.blank_contexts(problem.dim("P+L"));
    for (Index h = 0; h < std::ssize(contexts); ++h) {
      contexts[h].mask = mask.at(b, h);
      if (past > 0) {
        head_of(problem.input("past_k"), b, h).read_into(contexts[h].keys.data());
        head_of(problem.input("past_v"), b, h).read_into(contexts[h].values.data());
      }
    }
    Ops<T>::write(layer(Ops<T>::read(x.select(0, b)), contexts), outputs.at("out").select(0, b));
    for (Index h = 0; h < std::ssize(contexts); ++h) {
      Ops<T>::write(contexts[h].keys, head_of(outputs.at("present_k"), b, h));
      Ops<T>::write(contexts[h].values, head_of(outputs.at("present_v"), b, h));
    }
  });
}

}  // namespace attncheck::eigen
