#include "optimized/simd/axial_pool.h"

#include <algorithm>

namespace attncheck::simd {

AxisPool::Part::Part(AxisPool& pool, const LineWalk::Task& task)
    : pool_(pool),
      sums_(pool.sums_.from(task.index * pool.lines_.length)),
      counts_(&pool.counts_[task.index * pool.lines_.length]) {
  std::fill_n(sums_.data, pool.lines_.length * sums_.stride, 0.0F);
}

void AxisPool::Part::add(const Line& line) {
  if (pool_.is_filled_along_itself_) {
    targets_.clear();
    for (const int64_t place : line.kept.places) {
      targets_.push_back(sums_[place]);
    }
    for (const int64_t place : line.present.places) {
      ++counts_[place];
    }
  } else {
    // The whole line lies at one place.
    const int64_t place = line.first_cell / pool_.lines_.step % pool_.lines_.length;
    targets_.assign(line.kept.size(), sums_[place]);
    counts_[place] += line.present.size();
  }
  transfer_rows(Transfer::add, line.kept.rows.data(), targets_.data(), line.kept.size(),
                sums_.stride);
}

AxisPool::AxisPool(const Cells& cells, int64_t axis, const LineWalk& filler)
    : lines_(Lines::along(cells.shape.axes, axis)),
      is_filled_along_itself_(filler.axis() == axis),
      channels_(cells.shape.channels),
      frame_rows_(filler.tasks_per_frame() * lines_.length),
      sums_(Buffer::uninitialized(cells.frames() * frame_rows_, channels_)),
      counts_(cells.frames() * frame_rows_) {}

AxisPool AxisPool::of_all(const Cells& cells, int64_t axis, const Buffer& rows) {
  // The lines of the last axis lie one after another.
  const LineWalk walk(cells, std::ssize(cells.shape.axes) - 1, rows);
  AxisPool pool(cells, axis, walk);
  walk.for_each_task(1, [&](const LineWalk::Task& task) {
    Part part(pool, task);
    walk.for_each_line(task, [&](const Line& line) { part.add(line); });
  });
  return pool;
}

AxisPool::Means AxisPool::finish(int64_t frame) {
  const int64_t length = lines_.length;
  const Target features = sums_.from(frame * frame_rows_);
  int64_t* counts = &counts_[frame * frame_rows_];
  for (int64_t row = length; row < frame_rows_; ++row) {
    add_scaled(features[row], 1, channels_, features[row % length]);
    counts[row % length] += counts[row];
  }
  for (int64_t place = 0; place < length; ++place) {
    const auto divisor = static_cast<float>(std::max<int64_t>(counts[place], 1));
    for (int64_t channel = 0; channel < channels_; ++channel) {
      features[place][channel] /= divisor;
    }
  }
  return {features, {counts, static_cast<size_t>(length)}};
}

}  // namespace attncheck::simd
