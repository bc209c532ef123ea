// Walking the lines of a lattice whose cells are the rows of a grid.
#pragma once

#include "optimized/common/operands.h"
#include "optimized/common/options.h"
#include "optimized/loop/grid.h"

namespace attncheck::loop {

class Lattice {
 public:
  explicit Lattice(const Problem& problem)
      : shape(LatticeShape::of(problem)), valid_(values_or<float>(problem.find("valid"), 0, 0)) {}

  bool sparse() const { return !valid_.empty(); }
  bool present(int64_t row) const { return !sparse() || valid_[row % shape.cells] != 0; }

  // How many rows apart two neighbours along an axis are.
  int64_t step(int64_t axis) const { return row_major_strides(shape.axes)[axis]; }

  const LatticeShape shape;

 private:
  std::vector<float> valid_;
};

struct Line {
  Line(const Lattice& lattice, int64_t axis, int64_t number)
      : length(lattice.shape.axes[axis]),
        step(lattice.step(axis)),
        first(number / step * step * length + number % step) {
    for (int64_t place = 0; place < length; ++place) {
      if (lattice.present(row(place))) {
        present.push_back(place);
      }
    }
  }

  int64_t row(int64_t place) const { return first + place * step; }

  int64_t length;
  int64_t step;
  int64_t first;
  std::vector<int64_t> present;  // the places along the line that hold a cell
};

// Applies one row of a kernel to a line of `x`. `out` holds zeros.
template <class T>
void contract(const T* weights, const Line& line, const Grid<T>& x, bool renormalize, T* out) {
  T sum = 0;
  T magnitude = 0;
  for (const int64_t place : line.present) {
    add_scaled(out, weights[place], x[line.row(place)], x.columns);
    sum += weights[place];
    magnitude += std::abs(weights[place]);
  }
  if (!renormalize || std::abs(sum) <= static_cast<T>(kCancellationThreshold) * magnitude) {
    return;
  }
  for (int64_t channel = 0; channel < x.columns; ++channel) {
    out[channel] /= sum;
  }
}

}  // namespace attncheck::loop
