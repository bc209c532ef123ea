// Where the axial block keeps a lattice's cells, and walks over them a line at a time.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "optimized/common/operands.h"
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
  bool keeps_absent;
  std::vector<uint8_t> present;
  std::vector<int64_t> kept;    // the cell of each row
  std::vector<int64_t> row_of;  // the row of each cell
};

// Some of a line's cells.
struct LineCells {
  int64_t size() const { return std::ssize(places); }

  std::span<const int64_t> places;
  std::span<float* const> rows;
};

struct Line {
  int64_t first_cell;
  LineCells present;
  LineCells kept;  // all that have a row
};

// The lines along one axis, in tasks that do not depend on the number of threads or of frames.
class LineWalk {
 public:
  // Up to kLinesPerTask lines of one frame.
  struct Task {
    int64_t index;
    int64_t frame;
    int64_t first_line;
  };

  LineWalk(const Cells& cells, int64_t axis, const Buffer& rows)
      : cells_(cells), axis_(axis), lines_(Lines::along(cells.shape.axes, axis)), rows_(rows) {}

  int64_t axis() const { return axis_; }
  const Lines& lines() const { return lines_; }
  int64_t tasks_per_frame() const { return blocks_of(kLinesPerTask, lines_.count); }

  void for_each_task(int64_t work_per_element, const std::function<void(const Task&)>& run) const;
  void for_each_line(const Task& task, const std::function<void(const Line&)>& visit) const;

 private:
  const Cells& cells_;
  int64_t axis_;
  Lines lines_;
  const Buffer& rows_;
};

}  // namespace attncheck::simd
