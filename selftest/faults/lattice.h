// The lines of a lattice whose cells are the rows of a matrix, and the contraction along them.
#pragma once

#include "core/problem.h"
#include "selftest/faults/matrix.h"

namespace attncheck::faults {

// Evenly spaced cells.
struct Line {
  int64_t first;
  int64_t stride;
  int64_t length;

  int64_t cell(int64_t i) const { return first + i * stride; }
  Matrix read(const Matrix& cells) const;
  void write(Matrix& cells, const Matrix& line) const;
};

// Whether each cell is present. Empty where the problem has no `valid`.
using Presence = std::vector<float>;

class Lattice {
 public:
  explicit Lattice(const Problem& problem);

  // Of one frame, which is one batch item at one time step.
  int64_t cells() const { return element_count(shape_); }
  int64_t length(int64_t axis) const { return shape_[axis]; }
  bool present(int64_t cell) const { return valid_.empty() || valid_[cell % valid_.size()] != 0; }

  // Lines are numbered row-major over the frames and the other axes.
  Line line(int64_t axis, int64_t number) const;
  Presence presence(const Line& line) const;

 private:
  Shape shape_;
  Presence valid_;
};

Matrix contract_line(const Matrix& kernel, const Matrix& line, const Presence& presence,
                     const Quirks& quirks);

}  // namespace attncheck::faults
