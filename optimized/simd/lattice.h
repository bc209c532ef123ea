// The lines of a lattice, and the contraction of one line.
#pragma once

#include <span>
#include <vector>

#include "optimized/simd/rows.h"

namespace attncheck::simd {

// 1 for each present cell of a lattice, and 0 for the others.
std::vector<uint8_t> presence_of(const Tensor* valid, int64_t cells);

// The lines along one axis of one batch item and time step.
struct Lines {
  int64_t length;
  int64_t step;  // between neighbours on a line
  int64_t count;

  static Lines along(const Shape& axes, int64_t axis);

  int64_t cell(int64_t line, int64_t place) const {
    return (line / step * length + place) * step + line % step;
  }
};

// Lines are handed to threads this many at a time, to share the cost of their buffers.
inline constexpr int64_t kLinesPerTask = 64;

// Where each of the first rows of a tile starts.
std::vector<float*> row_starts(Target tile, int64_t rows);

// One line's weights, with a row for each present cell and a lane for each cell that is computed.
class LineKernel {
 public:
  explicit LineKernel(int64_t length);

  const Buffer& weights() const { return weights_; }

  // Copies the rows at `places`.
  void take_rows(Source from, std::span<const int64_t> places, int64_t lanes) const;
  // Turns scores into terms that only lack the division by their sum.
  void exponentiate(int64_t keys, int64_t lanes) const;
  // Divides each lane by its sum unless that cancels, and returns the sums.
  const float* renormalize(int64_t keys, int64_t lanes) const;
  void apply(int64_t keys, int64_t lanes, Source values, int64_t width, Target out) const;

 private:
  Buffer weights_;
  Buffer lane_values_;
};

}  // namespace attncheck::simd
