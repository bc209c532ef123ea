#include "optimized/simd/axial_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "optimized/common/parallel.h"
#include "optimized/simd/axial_pool.h"
#include "optimized/simd/projection.h"

namespace attncheck::simd {
namespace {

// A pooled softmax takes its exponentials once, against the highest score of all keys. A line whose
// own keys sum to less than this takes them again, so that none that matters has underflowed.
constexpr float kFaintestSum = 1e-4F;

// Except along the last axis, each cell of the next line lies just after this one's. Fetching two
// lines ahead leaves time for memory to answer.
constexpr int64_t kLinesAhead = 2;

// What a task needs to contract a line.
class LineWork {
 public:
  LineWork(const Lines& lines, int64_t channels)
      : kernel(lines.length),
        values(Buffer::uninitialized(lines.length, channels)),
        value_rows_(row_starts(values, lines.length)),
        ahead_((lines.step == 1 ? lines.length : kLinesAhead) * values.stride()) {}

  void gather(const LineCells& keys) const {
    transfer_rows(Transfer::copy, keys.rows.data(), value_rows_.data(), keys.size(),
                  values.stride());
  }

  // Each of `targets` gets one lane of the kernel: that of its place if `lanes` lists them, or else
  // the next.
  void contract(int64_t keys, const LineCells& targets, const int64_t* lanes) const {
    multiply({.rows = targets.size(),
              .columns = values.stride(),
              .depth = keys,
              .left = transposed(kernel.weights()),
              .right = values,
              .left_rows = lanes,
              .out_rows = targets.rows.data(),
              .ahead = ahead_});
  }

  const LineKernel kernel;
  const Buffer values;

 private:
  std::vector<float*> value_rows_;
  int64_t ahead_;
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
        walk_(cells, axis, h),
        lines_(walk_.lines()),
        channels_(cells.shape.channels),
        to_q_(weights.nested("q", index)["weight"]),
        to_k_(weights.nested("k", index)["weight"]),
        bias_by_key_(lines_.length, lines_.length, 0),
        gamma_(options.kernel_residual ? weights.numbered("gamma", index).at({}) : 0) {
    Rows::of(weights.numbered("bias", index)).read_transposed(bias_by_key_);
  }

  void run_per_line() const {
    walk_.for_each_task(lines_.length + 2 * channels_, [&](const LineWalk::Task& task) {
      const LineWork work(lines_, channels_);
      const Embeddings embeddings(lines_.length, channels_);
      walk_.for_each_line(task, [&](const Line& line) {
        const int64_t count = line.present.size();
        work.gather(line.present);
        score(work.values, line.present.places, embeddings, work.kernel.weights());
        gate(work.kernel, count, count);
        if (renormalizes()) {
          work.kernel.renormalize(count, count);
        }
        work.contract(count, line.present, nullptr);
      });
    });
  }

  const LineWalk& walk() const { return walk_; }

  // The results go on to the `next` axis's pool, if there is one, while they are in the cache.
  void run_pooled(AxisPool& own, AxisPool* next) const {
    const Buffer scores(cells_.frames() * lines_.length, lines_.length, 0);
    const Buffer gated = Buffer::uninitialized(cells_.frames() * lines_.length, lines_.length);
    build_pooled_kernels(own, scores, gated);
    walk_.for_each_task(lines_.length, [&](const LineWalk::Task& task) {
      const LineWork work(lines_, channels_);
      const int64_t first = task.frame * lines_.length;
      std::optional<AxisPool::Part> part;
      if (next != nullptr) {
        part.emplace(*next, task);
      }
      walk_.for_each_line(task, [&](const Line& line) {
        work.gather(line.present);
        take_pooled_kernel(scores.from(first), gated.from(first), line, work.kernel);
        work.contract(line.present.size(), line.kept, line.kept.places.data());
        if (part) {
          part->add(line);
        }
      });
    });
  }

 private:
  // The softmax gate leaves its division to the contraction.
  bool renormalizes() const { return options_.softmax_gate || cells_.sparse; }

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

  void build_pooled_kernels(AxisPool& pool, const Buffer& scores, const Buffer& gated) const {
    const int64_t length = lines_.length;
    std::vector<int64_t> places(length);
    std::iota(places.begin(), places.end(), 0);
    const double work = static_cast<double>(cells_.frames()) * length * channels_ * channels_;
    parallel_for(cells_.frames(), work, [&](int64_t frame) {
      const auto [features, counts] = pool.finish(frame);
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
    const LineCells& keys = line.present;
    kernel.take_rows(gated, keys.places, length);
    if (!renormalizes()) {
      return;
    }
    const float* sums = kernel.renormalize(keys.size(), length);
    const auto is_sound = [&](int64_t place) { return sums[place] >= kFaintestSum; };
    if (options_.softmax_gate && !std::ranges::all_of(line.kept.places, is_sound)) {
      kernel.take_rows(scores, keys.places, length);
      kernel.exponentiate(keys.size(), length);
      kernel.renormalize(keys.size(), length);
    }
  }

  const Cells& cells_;
  const AxialOptions& options_;
  LineWalk walk_;
  Lines lines_;
  int64_t channels_;
  Projection to_q_;
  Projection to_k_;
  Buffer bias_by_key_;
  float gamma_;
};

}  // namespace

void attend_along_axes(const Cells& cells, const AxialOptions& options, const Scope& weights,
                       int64_t layer, const Buffer& h) {
  const int64_t count = std::ssize(options.axes);
  std::optional<AxisPool> pool;
  for (int64_t turn = 0; turn < count; ++turn) {
    const AxisPass pass(cells, options.axes[turn], options, weights, layer * count + turn, h);
    if (options.per_line) {
      pass.run_per_line();
      continue;
    }
    AxisPool own = pool ? std::move(*pool) : AxisPool::of_all(cells, options.axes[turn], h);
    if (turn + 1 < count) {
      pool.emplace(cells, options.axes[turn + 1], pass.walk());
    }
    pass.run_pooled(own, turn + 1 < count ? &*pool : nullptr);
  }
}

}  // namespace attncheck::simd
