// The lines of a lattice. Each is gathered into a matrix that leaves out its absent cells.
#pragma once

#include <numeric>

#include "optimized/common/operands.h"
#include "optimized/common/options.h"
#include "optimized/eigen/matrix.h"

namespace attncheck::eigen {

using Indices = std::vector<Index>;

struct Line {
  Indices cells;
  Indices present_cells;
  Indices present_places;
};

class Lattice {
 public:
  explicit Lattice(const Problem& problem)
      : shape(LatticeShape::of(problem)),
        sparse(problem.find("valid") != nullptr),
        present(values_or<float>(problem.find("valid"), shape.cells, 1)) {}

  // The lines of one batch item and time step, found by moving the axis to the end.
  std::vector<Line> lines(Index axis) const {
    std::vector<double> numbers(shape.cells);
    std::iota(numbers.begin(), numbers.end(), 0);
    std::vector<int> order(shape.axes.size());
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end());
    numbers = Tensor::from_values(DType::f64, shape.axes, numbers).permute(order).values();

    const Index length = shape.axes[axis];
    std::vector<Line> result(shape.cells / length);
    for (Index i = 0; i < shape.cells; ++i) {
      Line& line = result[i / length];
      const auto cell = static_cast<Index>(numbers[i]);
      line.cells.push_back(cell);
      if (present[cell] != 0) {
        line.present_cells.push_back(cell);
        line.present_places.push_back(i % length);
      }
    }
    return result;
  }

  // One batch item and time step of x or out.
  Tensor frame(const Tensor& tensor, Index b, Index step) const {
    const bool time = tensor.rank() > std::ssize(shape.axes) + 2;
    return time ? head_of(tensor, b, step) : tensor.select(0, b);
  }

  const LatticeShape shape;
  const bool sparse;
  const std::vector<float> present;
};

template <class T>
Matrix<T> take_rows(const Matrix<T>& x, const Indices& rows) {
  return x(rows, Eigen::all);
}

template <class T>
Matrix<T> take_columns(const Matrix<T>& x, const Indices& columns) {
  return x(Eigen::all, columns);
}

// `weights` has a column for each present cell of the line.
template <class T>
void contract(const Matrix<T>& weights, const Line& line, const Matrix<T>& x, bool renormalize,
              Matrix<T>& out) {
  Matrix<T> result = Ops<T>::product(weights, take_rows(x, line.present_cells));
  if (renormalize) {
    const Column<T> sums = Ops<T>::row_sums(weights);
    const Column<T> limits =
        static_cast<T>(kCancellationThreshold) * Ops<T>::row_sums(weights.abs());
    result = Ops<T>::divide_rows(result, (sums.abs() <= limits).select(T{1}, sums));
  }
  out(line.cells, Eigen::all) = result;
}

}  // namespace attncheck::eigen
