// The layers that work on each token by itself.
#pragma once

#include "optimized/common/operands.h"
#include "optimized/loop/grid.h"

namespace attncheck::loop {

template <class T>
void divide_by_rms(Grid<T>& x, double epsilon) {
  for (int64_t row = 0; row < x.rows; ++row) {
    const T mean_square = dot(x[row], x[row], x.columns) / static_cast<T>(x.columns);
    const T rms = std::sqrt(mean_square + static_cast<T>(epsilon));
    for (int64_t channel = 0; channel < x.columns; ++channel) {
      x[row][channel] /= rms;
    }
  }
}

template <class T>
Grid<T> rmsnorm(Grid<T> x, const Tensor& weight, double epsilon) {
  const std::vector<T> gains = weight.values<T>();
  divide_by_rms(x, epsilon);
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t channel = 0; channel < x.columns; ++channel) {
      x[row][channel] *= gains[channel];
    }
  }
  return x;
}

template <class T>
Grid<T> swiglu(const Grid<T>& x, const Scope& weights) {
  const Grid<T> gate = project(x, Grid<T>(weights["gate_proj.weight"]));
  Grid<T> hidden = project(x, Grid<T>(weights["up_proj.weight"]));
  for (size_t i = 0; i < hidden.values.size(); ++i) {
    hidden.values[i] *= gate.values[i] * sigmoid(gate.values[i]);
  }
  return project(hidden, Grid<T>(weights["down_proj.weight"]));
}

}  // namespace attncheck::loop
