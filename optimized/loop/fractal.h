#pragma once

#include "optimized/common/operands.h"
#include "optimized/loop/grid.h"

namespace attncheck::loop {

template <class T>
class Fractal {
 public:
  Fractal(const Scope& weights, const Params& params);

  // One sequence. `s` [N,H,D,D] and `z` [N,H,D] go from the initial to the final state.
  Grid<T> operator()(const Grid<T>& x, T* s, T* z) const;
  Grid<T> operator()(const Grid<T>& x) const;

 private:
  Grid<T> projection(const Grid<T>& x, int64_t index) const;

  int64_t heads_;
  std::vector<Grid<T>> weights_;  // for q, k, v and the output, transposed
  Grid<T> biases_;
  std::vector<T> level_shares_;
  std::vector<double> level_offsets_;
};

}  // namespace attncheck::loop
