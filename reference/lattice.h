// The geometry of a lattice. A frame is one batch item at one time step; `x` is read as a matrix
// with one row per cell, frame after frame.
#pragma once

#include <cstddef>
#include <vector>

#include "core/problem.h"

namespace attncheck::reference {

// The cells along one axis, the others being fixed.
struct Line {
  std::vector<std::ptrdiff_t> cells;    // numbered row-major within a frame
  std::vector<std::ptrdiff_t> present;  // the places on the line whose cells are present
};

struct Lattice {
  explicit Lattice(const Problem& problem);

  // Row-major over the other axes.
  std::vector<Line> lines(int64_t axis) const;

  // The rows of `x` that hold a line in one frame.
  std::vector<std::ptrdiff_t> rows(int64_t frame, const Line& line) const;

  Shape shape;
  int64_t cells = 1;
  int64_t steps = 1;
  int64_t frames = 0;
  bool sparse = false;  // the case has `valid`, even if all of it is true
  std::vector<bool> present;
};

}  // namespace attncheck::reference
