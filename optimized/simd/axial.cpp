// The axial block. Absent cells take no memory and no work unless pooling reads them.
#include <algorithm>
#include <functional>
#include <memory>

#include "optimized/simd/axial_attention.h"
#include "optimized/simd/feed_forward.h"
#include "optimized/simd/fractal.h"
#include "optimized/simd/hybrid.h"
#include "optimized/simd/kernels.h"

namespace attncheck::simd {
namespace {

class AxialBlock {
 public:
  explicit AxialBlock(const Problem& problem)
      : options_(AxialOptions::from(problem.params)),
        weights_(problem),
        cells_(problem, options_.pool_all),
        channels_(cells_.shape.channels),
        frame_rows_(std::ssize(cells_.kept)),
        x_(Buffer::uninitialized(cells_.rows(), channels_)),
        h_(Buffer::uninitialized(cells_.rows(), channels_)) {}

  void run(const Rows& x, const Rows& out) const {
    read(x, norm_of("norms", 0));
    for (int64_t layer = 0; layer < options_.layers; ++layer) {
      attend_along_axes(cells_, options_, weights_, layer, h_);
      const bool last = layer + 1 == options_.layers;
      const Handover next = last ? Handover([](int64_t, int64_t) {}) : norm_of("norms", layer + 1);
      if (options_.mixer == AxialOptions::Mixer::none) {
        project_out(layer, next);
      } else {
        project_out(layer, norm_of("time_norms", layer));
        mix_time(layer, next);
      }
    }
    write(out);
  }

 private:
  // Takes rows from x_ to h_, while they are still in the cache.
  using Handover = std::function<void(int64_t first, int64_t count)>;

  // Calls `task(row, stored_row)` on each row of x_ that holds a present cell, and zeroes the rest.
  template <class Task>
  void for_present_rows(int64_t first, int64_t count, const Task& task) const {
    int64_t frame = first / frame_rows_;
    int64_t own = first % frame_rows_;
    for (int64_t row = first; row < first + count; ++row) {
      const int64_t cell = cells_.kept[own];
      if (cells_.present[cell] != 0) {
        task(row, frame * cells_.shape.cells + cell);
      } else {
        std::fill_n(x_[row], channels_, 0.0F);
      }
      if (++own == frame_rows_) {
        own = 0;
        ++frame;
      }
    }
  }

  void read(const Rows& x, const Handover& next) const {
    for_each_row_block(cells_.rows(), channels_, [&](int64_t first, int64_t count) {
      for_present_rows(first, count, [&](int64_t row, int64_t stored_row) {
        x.slice(stored_row, 1).read(x_.from(row));
      });
      next(first, count);
    });
  }

  void write(const Rows& out) const {
    const Buffer zeros(1, channels_, 0);
    for_each_row_block(out.count, channels_, [&](int64_t first, int64_t count) {
      for (int64_t stored_row = first; stored_row < first + count; ++stored_row) {
        const int64_t row = cells_.row_of[stored_row % cells_.shape.cells];
        const int64_t frame = stored_row / cells_.shape.cells;
        out.slice(stored_row, 1)
            .write(row == Cells::kNoRow ? zeros.from(0) : x_.from(frame * frame_rows_ + row));
      }
    });
  }

  Handover norm_of(const char* name, int64_t layer) const {
    if (!options_.norm) {
      return [this](int64_t first, int64_t count) {
        Rows::of(x_.from(first), count, channels_).read(h_.from(first));
      };
    }
    const auto norm = std::make_shared<RowNorm>(RowNorm::layer(weights_.nested(name, layer)));
    return [this, norm](int64_t first, int64_t count) {
      norm->apply(x_.from(first), count, h_.from(first));
    };
  }

  void project_out(int64_t layer, const Handover& next) const {
    const Scope own = weights_.nested("out", layer);
    const Projection projection(own["weight"], &own["bias"]);
    for_each_row_block(cells_.rows(), channels_ * channels_, [&](int64_t first, int64_t count) {
      const Buffer block = Buffer::uninitialized(count, channels_);
      projection.apply(h_.from(first), count, block,
                       Rows::of(x_.from(first), count, x_.stride()).upcoming(0, count));
      for_present_rows(first, count, [&](int64_t row, int64_t /*stored_row*/) {
        if (options_.residual) {
          add_scaled(block[row - first], 1, channels_, x_[row]);
        } else {
          std::copy_n(block[row - first], channels_, x_[row]);
        }
      });
      next(first, count);
    });
  }

  void mix_time(int64_t layer, const Handover& next) const {
    const int64_t steps = cells_.shape.steps;
    const Buffer histories(cells_.rows(), channels_, 0);
    const auto in_history = [&](int64_t row) {
      const int64_t frame = row / frame_rows_;
      return histories[(frame / steps * frame_rows_ + row % frame_rows_) * steps + frame % steps];
    };
    for_each_row_block(cells_.rows(), channels_, [&](int64_t first, int64_t count) {
      for_present_rows(first, count, [&](int64_t row, int64_t /*stored_row*/) {
        std::copy_n(h_[row], channels_, in_history(row));
      });
    });

    const Scope mixer = weights_.nested("mixers", layer);
    const Rows rows = Rows::of(histories, cells_.rows(), channels_);
    const int64_t sequences = cells_.shape.batch * frame_rows_;
    if (options_.mixer == AxialOptions::Mixer::fractal) {
      fractal(mixer, options_.mixer_params, sequences, rows, rows);
    } else {
      hybrid(mixer, options_.mixer_params, sequences, rows, rows);
    }

    for_each_row_block(cells_.rows(), channels_, [&](int64_t first, int64_t count) {
      for_present_rows(first, count, [&](int64_t row, int64_t /*stored_row*/) {
        add_scaled(in_history(row), 1, channels_, x_[row]);
      });
      next(first, count);
    });
  }

  AxialOptions options_;
  Scope weights_;
  Cells cells_;
  int64_t channels_;
  int64_t frame_rows_;
  Buffer x_;
  Buffer h_;
};

}  // namespace

void run_axial(const Problem& problem, const TensorMap& outputs) {
  const Tensor x = flattened(problem.input("x"));
  AxialBlock(problem).run(Rows::of(x), Rows::of(flattened(outputs.at("out"))));
}

}  // namespace attncheck::simd
