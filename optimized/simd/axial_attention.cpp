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

// A line's present cells, and what a task needs to contract it.
struct LineWork {
  LineWork(int64_t length, int64_t channels)
      : kernel(length),
        values(length, channels, 0),
        result(Buffer::uninitialized(length, channels)) {}

  int64_t size() const { return std::ssize(places); }

  LineKernel kernel;
  Buffer values;
  Buffer result;
  std::vector<int64_t> places;
  std::vector<float*> rows;  // for every place; null for a cell without a row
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
    for_each_task(2 * channels_, [&](int64_t begin, int64_t end, LineWork& work) {
      const Embeddings embeddings(lines_.length, channels_);
      for (int64_t line = begin; line < end; ++line) {
        gather(line, work);
        score(work.values, work.places, embeddings, work.kernel.weights());
        gate(work.kernel, work.size(), work.size());
        if (renormalizes()) {
          work.kernel.renormalize(work.size(), work.size());
        }
        work.kernel.apply(work.size(), work.size(), work.values, channels_, work.result);
        for (int64_t lane = 0; lane < work.size(); ++lane) {
          std::copy_n(work.result[lane], channels_, work.rows[work.places[lane]]);
        }
      }
    });
  }

  void run_pooled() const {
    const int64_t length = lines_.length;
    const Buffer scores(cells_.frames() * length, length, 0);
    const Buffer gated = Buffer::uninitialized(cells_.frames() * length, length);
    build_pooled_kernels(scores, gated);
    for_each_task(0, [&](int64_t begin, int64_t end, LineWork& work) {
      for (int64_t line = begin; line < end; ++line) {
        gather(line, work);
        const int64_t first = line / lines_.count * length;
        take_pooled_kernel(scores.from(first), gated.from(first), work);
        work.kernel.apply(work.size(), length, work.values, channels_, work.result);
        for (int64_t place = 0; place < length; ++place) {
          if (work.rows[place] != nullptr) {
            std::copy_n(work.result[place], channels_, work.rows[place]);
          }
        }
      }
    });
  }

 private:
  // The softmax gate leaves its division to the contraction.
  bool renormalizes() const { return options_.softmax_gate || cells_.sparse; }

  void for_each_task(int64_t projected,
                     const std::function<void(int64_t, int64_t, LineWork&)>& task) const {
    const int64_t count = cells_.frames() * lines_.count;
    const double work =
        static_cast<double>(cells_.rows()) * channels_ * (lines_.length + projected);
    parallel_for(blocks_of(kLinesPerTask, count), work, [&](int64_t index) {
      LineWork line_work(lines_.length, channels_);
      task(index * kLinesPerTask, std::min(count, (index + 1) * kLinesPerTask), line_work);
    });
  }

  // Lines are numbered through all frames.
  void gather(int64_t line, LineWork& work) const {
    const int64_t first_row = line / lines_.count * std::ssize(cells_.kept);
    const int64_t first_cell = lines_.cell(line % lines_.count, 0);
    work.places.clear();
    work.rows.resize(lines_.length);
    for (int64_t place = 0; place < lines_.length; ++place) {
      const int64_t cell = first_cell + place * lines_.step;
      const int64_t row = cells_.row_of[cell];
      work.rows[place] = row == Cells::kNoRow ? nullptr : h_[first_row + row];
      if (cells_.present[cell]) {
        std::copy_n(work.rows[place], channels_, work.values[work.size()]);
        work.places.push_back(place);
      }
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

  // Adds one place's cells to `sum`, and returns the number of present ones.
  int64_t pool(int64_t frame, int64_t place, float* sum) const {
    const Source rows = h_.from(frame * std::ssize(cells_.kept));
    int64_t count = 0;
    for (int64_t line = 0; line < lines_.count; line += lines_.step) {
      const int64_t first_cell = lines_.cell(line, place);
      for (int64_t cell = first_cell; cell < first_cell + lines_.step; ++cell) {
        count += cells_.present[cell] ? 1 : 0;
        if (cells_.row_of[cell] != Cells::kNoRow) {
          add_scaled(rows[cells_.row_of[cell]], 1, channels_, sum);
        }
      }
    }
    return count;
  }

  void build_pooled_kernels(const Buffer& scores, const Buffer& gated) const {
    const int64_t length = lines_.length;
    const Buffer features(cells_.frames() * length, channels_, 0);
    std::vector<int64_t> counts(cells_.frames() * length);
    parallel_for(std::ssize(counts), cells_.rows() * channels_, [&](int64_t row) {
      counts[row] = pool(row / length, row % length, features[row]);
      const auto divisor = static_cast<float>(std::max<int64_t>(counts[row], 1));
      for (int64_t channel = 0; channel < channels_; ++channel) {
        features[row][channel] /= divisor;
      }
    });
    std::vector<int64_t> places(length);
    std::iota(places.begin(), places.end(), 0);
    const double work = static_cast<double>(counts.size()) * channels_ * (channels_ + length);
    parallel_for(cells_.frames(), work, [&](int64_t frame) {
      const int64_t first = frame * length;
      score(features.from(first), places, Embeddings(length, channels_), scores.from(first));
      // No line reads a key whose place has no present cell, so it must not set the maximum.
      for (int64_t key = first; key < first + length; ++key) {
        std::fill_n(scores[key], counts[key] == 0 ? length : 0, -INFINITY);
      }
      const LineKernel kernel(length);
      kernel.take_rows(scores.from(first), places, length);
      gate(kernel, length, length);
      std::copy_n(kernel.weights().data(), length * gated.stride(), gated[first]);
    });
  }

  void take_pooled_kernel(Source scores, Source gated, const LineWork& work) const {
    const int64_t length = lines_.length;
    work.kernel.take_rows(gated, work.places, length);
    if (!renormalizes()) {
      return;
    }
    const float* sums = work.kernel.renormalize(work.size(), length);
    bool sound = true;
    for (int64_t place = 0; options_.softmax_gate && place < length; ++place) {
      sound &= work.rows[place] == nullptr || sums[place] >= kFaintestSum;
    }
    if (!sound) {
      work.kernel.take_rows(scores, work.places, length);
      work.kernel.exponentiate(work.size(), length);
      work.kernel.renormalize(work.size(), length);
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
