// Attention along one axis of a lattice, in place, one line at a time.
#pragma once

#include "optimized/common/operands.h"
#include "optimized/common/options.h"
#include "optimized/simd/lattice.h"

namespace attncheck::simd {

// The cells that have a row in the block's buffers: the present ones, and the others only if
// pooling reads them. Each batch item and time step is a frame of `kept.size()` rows.
struct Cells {
  static constexpr int64_t kNoRow = -1;

  Cells(const Problem& problem, bool keep_absent);

  int64_t frames() const { return shape.batch * shape.steps; }
  int64_t rows() const { return frames() * std::ssize(kept); }

  LatticeShape shape;
  bool sparse;
  std::vector<bool> present;
  std::vector<int64_t> kept;    // the cell of each row
  std::vector<int64_t> row_of;  // the row of each cell
};

// `index` numbers the weights.
void attend_along(const Cells& cells, int64_t axis, const AxialOptions& options,
                  const Scope& weights, int64_t index, const Buffer& h);

}  // namespace attncheck::simd
