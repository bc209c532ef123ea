#include "optimized/simd/axial_lines.h"

#include <algorithm>

#include "optimized/common/parallel.h"

namespace attncheck::simd {
namespace {

// Room for the cells of one line after another.
class CellList {
 public:
  explicit CellList(int64_t length) : places_(length), rows_(length) {}

  // Those for which is_listed(cell, row) holds. It has no branch, which a random lattice would
  // mispredict.
  template <class Test>
  LineCells fill(const Cells& cells, int64_t first_cell, int64_t step, Target frame,
                 const Test& is_listed) {
    const int64_t* row_of = cells.row_of.data();
    size_t count = 0;
    for (int64_t place = 0, cell = first_cell; place < std::ssize(places_); ++place, cell += step) {
      const int64_t row = row_of[cell];
      places_[count] = place;
      rows_[count] = frame[std::max<int64_t>(row, 0)];
      count += static_cast<size_t>(is_listed(cell, row));
    }
    return {std::span(places_).first(count), std::span(rows_).first(count)};
  }

 private:
  std::vector<int64_t> places_;
  std::vector<float*> rows_;
};

}  // namespace

Cells::Cells(const Problem& problem, bool keep_absent)
    : shape(LatticeShape::of(problem)),
      sparse(problem.find("valid") != nullptr),
      keeps_absent(sparse && keep_absent),
      present(presence_of(problem.find("valid"), shape.cells)),
      kept(shape.cells),
      row_of(shape.cells) {
  // No branch here either.
  int64_t count = 0;
  for (int64_t cell = 0; cell < shape.cells; ++cell) {
    const int64_t has_row = present[cell] | static_cast<int>(keep_absent);
    kept[count] = cell;
    row_of[cell] = has_row * (count - kNoRow) + kNoRow;
    count += has_row;
  }
  kept.resize(count);
}

void LineWalk::for_each_task(int64_t work_per_element,
                             const std::function<void(const Task&)>& run) const {
  const double work = static_cast<double>(cells_.rows()) * cells_.shape.channels * work_per_element;
  parallel_runs(cells_.frames() * tasks_per_frame(), work, [&](int64_t index) {
    run({index, index / tasks_per_frame(), index % tasks_per_frame() * kLinesPerTask});
  });
}

void LineWalk::for_each_line(const Task& task,
                             const std::function<void(const Line&)>& visit) const {
  const Target frame = rows_.from(task.frame * std::ssize(cells_.kept));
  const auto has_row = [](int64_t /*cell*/, int64_t row) { return row != Cells::kNoRow; };
  const auto is_present = [&](int64_t cell, int64_t /*row*/) { return cells_.present[cell] != 0; };
  CellList kept(lines_.length);
  CellList present(lines_.length);
  const int64_t end = std::min(lines_.count, task.first_line + kLinesPerTask);
  for (int64_t number = task.first_line; number < end; ++number) {
    Line line{.first_cell = lines_.cell(number, 0)};
    line.kept = kept.fill(cells_, line.first_cell, lines_.step, frame, has_row);
    line.present = cells_.keeps_absent
                       ? present.fill(cells_, line.first_cell, lines_.step, frame, is_present)
                       : line.kept;
    visit(line);
  }
}

}  // namespace attncheck::simd
