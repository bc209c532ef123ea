#include "optimized/simd/axial_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "optimized/common/parallel.h"
#include "optimized/simd/projection.h"

namespace attncheck::simd {
namespace {

// A pooled softmax takes its exponentials once, against the highest score of all keys. A line whose
// own keys sum to less than this takes them again, so that none that matters has underflowed.
constexpr float kFaintestSum = 1e-4F;

// Where a line's cells are.
struct Line {
  int64_t size() const { return std::ssize(places); }

  std::vector<float*> rows;     // for every place; null for a cell without a row
  std::vector<int64_t> places;  // of the present cells
  std::vector<float*> present_rows;
};

// What a task needs to contract a line.
class LineWork {
 public:
  LineWork(int64_t length, int64_t channels)
      : kernel(length),
        values(Buffer::uninitialized(length, channels)),
        result_(Buffer::uninitialized(length, channels)),
        value_rows_(row_starts(values, length)),
        result_rows_(row_starts(result_, length)) {}

  void gather(const Line& line) const {
    transfer_rows(Transfer::copy, line.present_rows.data(), value_rows_.data(), line.size(),
                  values.stride());
  }

  // Each lane of the kernel goes to one of `targets`.
  void contract(const Line& line, const std::vector<float*>& targets) const {
    kernel.apply(line.size(), std::ssize(targets), values, values.stride(), result_);
    transfer_rows(Transfer::copy, result_rows_.data(), targets.data(), std::ssize(targets),
                  values.stride());
  }

  const LineKernel kernel;
  const Buffer values;

 private:
  Buffer result_;
  std::vector<float*> value_rows_;
  std::vector<float*> result_rows_;
};

struct Embeddings {
  Embeddings(int64_t length, int64_t channels)
      : keys(length, channels, 0),
        queries(padded(length), channels, 0),
        queries_by_channel(padded(channels), length, 0) {}

  Buffer keys;
  Buffer queries;
  Buffer queries_by_channel;
};

class AxisPass {
 public:
  AxisPass(const Cells& cells, int64_t axis, const AxialOptions& options, const Scope& weights,
           int64_t index, const Buffer& h)
      : cells_(cells),
        options_(options),
        lines_(Lines::along(cells.shape.axes, axis)),
        channels_(cells.shape.channels),
        h_(h),
        to_q_(weights.nested("q", index)["weight"]),
        to_k_(weights.nested("k", index)["weight"]),
        bias_by_key_(lines_.length, lines_.length, 0),
        gamma_(options.kernel_residual ? weights.numbered("gamma", index).at({}) : 0) {
    Rows::of(weights.numbered("bias", index)).read_transposed(bias_by_key_);
  }

  void run_per_line() const {
    for_each_task(lines_.length + 2 * channels_, [&](const Task& task) {
      const LineWork work(lines_.length, channels_);
      const Embeddings embeddings(lines_.length, channels_);
      for_each_line(task, [&](const Line& line) {
        work.gather(line);
        score(work.values, line.places, embeddings, work.kernel.weights());
        gate(work.kernel, line.size(), line.size());
        if (renormalizes()) {
          work.kernel.renormalize(line.size(), line.size());
        }
        work.contract(line, line.present_rows);
      });
    });
  }

  void run_pooled() const {
    const Buffer scores(cells_.frames() * lines_.length, lines_.length, 0);
    const Buffer gated = Buffer::uninitialized(cells_.frames() * lines_.length, lines_.length);
    build_pooled_kernels(scores, gated);
    for_each_task(lines_.length, [&](const Task& task) {
      const LineWork work(lines_.length, channels_);
      const int64_t first = task.frame * lines_.length;
      for_each_line(task, [&](const Line& line) {
        work.gather(line);
        take_pooled_kernel(scores.from(first), gated.from(first), line, work.kernel);
        work.contract(line, line.rows);
      });
    });
  }

 private:
  // Up to kLinesPerTask lines of one frame.
  struct Task {
    int64_t index;
    int64_t frame;
    int64_t first_line;
  };

  // The softmax gate leaves its division to the contraction.
  bool renormalizes() const { return options_.softmax_gate || cells_.sparse; }

  int64_t tasks_per_frame() const { return blocks_of(kLinesPerTask, lines_.count); }

  void for_each_task(int64_t work_per_element, const std::function<void(const Task&)>& run) const {
    const double work = static_cast<double>(cells_.rows()) * channels_ * work_per_element;
    parallel_runs(cells_.frames() * tasks_per_frame(), work, [&](int64_t index) {
      run({index, index / tasks_per_frame(), index % tasks_per_frame() * kLinesPerTask});
    });
  }

  void for_each_line(const Task& task, const std::function<void(const Line&)>& visit) const {
    const Target rows = h_.from(task.frame * std::ssize(cells_.kept));
    const int64_t end = std::min(lines_.count, task.first_line + kLinesPerTask);
    Line line{.rows = std::vector<float*>(lines_.length)};
    for (int64_t number = task.first_line; number < end; ++number) {
      const int64_t first_cell = lines_.cell(number, 0);
      line.places.resize(lines_.length);
      line.present_rows.resize(lines_.length);
      // Without branches, which a random lattice would mispredict.
      int64_t count = 0;
      for (int64_t place = 0; place < lines_.length; ++place) {
        const int64_t cell = first_cell + place * lines_.step;
        const int64_t row = cells_.row_of[cell];
        float* const choices[] = {nullptr, rows[std::max<int64_t>(row, 0)]};
        line.rows[place] = choices[static_cast<int>(row != Cells::kNoRow)];
        line.present_rows[count] = line.rows[place];
        line.places[count] = place;
        count += static_cast<int64_t>(cells_.present[cell]);
      }
      line.places.resize(count);
      line.present_rows.resize(count);
      visit(line);
    }
  }

  // The scores among the features of some places, a row for each key.
  void score(Source features, std::span<const int64_t> places, const Embeddings& embeddings,
             Target scores) const {
    const int64_t count = std::ssize(places);
    to_q_.apply(features, count, embeddings.queries);
    to_k_.apply(features, count, embeddings.keys);
    if (options_.qk_norm) {
      const Norm norm{static_cast<float>(kRmsEpsilon)};
      normalize_rows(norm, embeddings.queries, count, channels_, embeddings.queries);
      normalize_rows(norm, embeddings.keys, count, channels_, embeddings.keys);
    }
    transpose(embeddings.queries, padded(count), padded(channels_), embeddings.queries_by_channel);
    multiply({count, padded(count), channels_, as_is(embeddings.keys),
              embeddings.queries_by_channel, scores});
    const auto scale = static_cast<float>(1 / std::sqrt(channels_));
    for (int64_t key = 0; key < count; ++key) {
      const float* bias = bias_by_key_[places[key]];
      float* row = scores[key];
      for (int64_t lane = 0; lane < count; ++lane) {
        row[lane] = row[lane] * scale + bias[places[lane]];
      }
      row[key] += gamma_;
    }
  }

  void gate(const LineKernel& kernel, int64_t keys, int64_t lanes) const {
    if (options_.softmax_gate) {
      kernel.exponentiate(keys, lanes);
      return;
    }
    for (int64_t key = 0; key < keys; ++key) {
      float* row = kernel.weights()[key];
      for (int64_t lane = 0; lane < padded(lanes); ++lane) {
        row[lane] = std::max(row[lane], row[lane] * static_cast<float>(kLeakySlope));
      }
    }
  }

  // Each task's sums, and its number of present cells, for each place along the axis.
  void pool_by_task(const Buffer& sums, std::vector<int64_t>& counts) const {
    for_each_task(1, [&](const Task& task) {
      const int64_t first = task.index * lines_.length;
      const std::vector<float*> targets = row_starts(sums.from(first), lines_.length);
      for_each_line(task, [&](const Line& line) {
        transfer_rows(Transfer::add, line.rows.data(), targets.data(), lines_.length,
                      sums.stride());
        for (const int64_t place : line.places) {
          ++counts[first + place];
        }
      });
    });
  }

  void build_pooled_kernels(const Buffer& scores, const Buffer& gated) const {
    const int64_t length = lines_.length;
    const int64_t frame_rows = tasks_per_frame() * length;
    const Buffer sums(cells_.frames() * frame_rows, channels_, 0);
    std::vector<int64_t> task_counts(cells_.frames() * frame_rows);
    pool_by_task(sums, task_counts);

    std::vector<int64_t> places(length);
    std::iota(places.begin(), places.end(), 0);
    const double work = static_cast<double>(cells_.frames()) * length * channels_ * channels_;
    parallel_for(cells_.frames(), work, [&](int64_t frame) {
      const Target features = sums.from(frame * frame_rows);
      int64_t* counts = &task_counts[frame * frame_rows];
      for (int64_t row = length; row < frame_rows; ++row) {
        add_scaled(features[row], 1, channels_, features[row % length]);
        counts[row % length] += counts[row];
      }
      for (int64_t place = 0; place < length; ++place) {
        const auto divisor = static_cast<float>(std::max<int64_t>(counts[place], 1));
        for (int64_t channel = 0; channel < channels_; ++channel) {
          features[place][channel] /= divisor;
        }
      }
      const int64_t first = frame * length;
      score(features, places, Embeddings(length, channels_), scores.from(first));
      // No line reads a key whose place has no present cell, so it must not set the maximum.
      for (int64_t key = 0; key < length; ++key) {
        std::fill_n(scores[first + key], counts[key] == 0 ? length : 0, -INFINITY);
      }
      const LineKernel kernel(length);
      kernel.take_rows(scores.from(first), places, length);
      gate(kernel, length, length);
      std::copy_n(kernel.weights().data(), length * gated.stride(), gated[first]);
    });
  }

  void take_pooled_kernel(Source scores, Source gated, const Line& line,
                          const LineKernel& kernel) const {
    const int64_t length = lines_.length;
    kernel.take_rows(gated, line.places, length);
    if (!renormalizes()) {
      return;
    }
    const float* sums = kernel.renormalize(line.size(), length);
    bool sound = true;
    for (int64_t place = 0; options_.softmax_gate && place < length; ++place) {
      sound &= sums[place] >= kFaintestSum || line.rows[place] == nullptr;
    }
    if (!sound) {
      kernel.take_rows(scores, line.places, length);
      kernel.exponentiate(line.size(), length);
      kernel.renormalize(line.size(), length);
    }
  }

  const Cells& cells_;
  const AxialOptions& options_;
  Lines lines_;
  int64_t channels_;
  const Buffer& h_;
  Projection to_q_;
  Projection to_k_;
  Buffer bias_by_key_;
  float gamma_;
};

}  // namespace

Cells::Cells(const Problem& problem, bool keep_absent)
    : shape(LatticeShape::of(problem)),
      sparse(problem.find("valid") != nullptr),
      present(presence_of(problem.find("valid"), shape.cells)),
      row_of(shape.cells, kNoRow) {
  for (int64_t cell = 0; cell < shape.cells; ++cell) {
    if (keep_absent || present[cell]) {
      row_of[cell] = std::ssize(kept);
      kept.push_back(cell);
    }
  }
}

void attend_along(const Cells& cells, int64_t axis, const AxialOptions& options,
                  const Scope& weights, int64_t index, const Buffer& h) {
  const AxisPass pass(cells, axis, options, weights, index, h);
  if (options.per_line) {
    pass.run_per_line();
  } else {
    pass.run_pooled();
  }
}

}  // namespace attncheck::simd
