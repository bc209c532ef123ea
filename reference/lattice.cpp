#include "reference/lattice.h"

namespace attncheck::reference {

Lattice::Lattice(const Problem& problem) {
  const bool time = problem.params.flag("time");
  const Shape& x = problem.input("x").shape();
  shape.assign(x.begin() + (time ? 2 : 1), x.end() - 1);
  cells = element_count(shape);
  steps = time ? problem.dim("T") : 1;
  frames = problem.dim("B") * steps;
  present.assign(cells, true);
  if (const Tensor* valid = problem.find("valid")) {
    sparse = true;
    const std::vector<float> flags = valid->values<float>();
    present.assign(flags.begin(), flags.end());
  }
}

std::vector<Line> Lattice::lines(int64_t axis) const {
  const int64_t stride = row_major_strides(shape)[axis];
  std::vector<Line> result;
  for (int64_t first = 0; first < cells && frames > 0; ++first) {
    if (first / stride % shape[axis] != 0) {
      continue;
    }
    Line& line = result.emplace_back();
    for (int64_t place = 0; place < shape[axis]; ++place) {
      line.cells.push_back(first + place * stride);
      if (present[line.cells.back()]) {
        line.present.push_back(place);
      }
    }
  }
  return result;
}

std::vector<std::ptrdiff_t> Lattice::rows(int64_t frame, const Line& line) const {
  std::vector<std::ptrdiff_t> result = line.cells;
  for (std::ptrdiff_t& row : result) {
    row += frame * cells;
  }
  return result;
}

}  // namespace attncheck::reference
