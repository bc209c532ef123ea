#pragma once

#include "optimized/common/operands.h"
#include "optimized/common/options.h"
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

}  // namespace attncheck::eigen
