// The mean of the cells at each place along one axis, from which a pooled kernel is made.
#pragma once

#include <span>
#include <vector>

#include "optimized/simd/axial_lines.h"

namespace attncheck::simd {

// A walk along any axis fills it. Each task has sums of its own, which are added in their order.
class AxisPool {
 public:
  class Part {
   public:
    Part(AxisPool& pool, const LineWalk::Task& task);

    void add(const Line& line);

   private:
    const AxisPool& pool_;
    Target sums_;
    int64_t* counts_;
    std::vector<float*> targets_;
  };

  struct Means {
    Source features;
    std::span<const int64_t> counts;  // of the present cells
  };

  AxisPool(const Cells& cells, int64_t axis, const LineWalk& filler);

  // Filled by a walk of its own.
  static AxisPool of_all(const Cells& cells, int64_t axis, const Buffer& rows);

  // Once for each frame, after all its tasks have added their lines.
  Means finish(int64_t frame);

 private:
  Lines lines_;
  bool is_filled_along_itself_;
  int64_t channels_;
  int64_t frame_rows_;
  Buffer sums_;  // a row for each task and place
  std::vector<int64_t> counts_;
};

}  // namespace attncheck::simd
