// The gated delta rule a chunk at a time: a triangular solve gives the chunk's updates, and the
// rest is linear attention on them. Decays are running products, so none can overflow.
#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "optimized/common/operands.h"
#include "optimized/common/parallel.h"
#include "optimized/simd/kernels.h"
#include "optimized/simd/rows.h"

namespace attncheck::simd {
namespace {

// As for linear attention: the fewest tokens that keep a product busy.
constexpr int64_t kDeltaChunk = 32;

// Arithmetic on subnormal numbers is slow, and strong decays are full of them.
float flushed(float x) {
  return std::abs(x) < FLT_MIN ? 0 : x;
}

void scale_run(float factor, int64_t count, float* values) {
  for (int64_t i = 0; i < count; ++i) {
    values[i] = flushed(values[i] * factor);
  }
}

// One key head, and the query heads that read it.
class DeltaScan {
 public:
  DeltaScan(const Problem& problem, const TensorMap& outputs, int64_t b, int64_t h)
      : problem_(problem), outputs_(outputs), b_(b), h_(h) {
    // The key head comes last.
    for (int64_t i = 0; i <= group_; ++i) {
      lefts_.emplace_back(kDeltaChunk, width_, 0);
      weights_.emplace_back(kDeltaChunk, kDeltaChunk, 0);
    }
    for (Buffer* keys : {&aged_, &plain_keys_}) {
      *keys = Buffer(width_, kDeltaChunk, 0);
    }
  }

  void run() {
    if (const Tensor* initial = problem_.find("state_s")) {
      Rows::of(head_of(*initial, b_, h_)).read(state_);
    }
    const Heads out = Heads::of(outputs_.at("out"));
    for (first_ = 0; first_ < problem_.dim("L"); first_ += kDeltaChunk) {
      count_ = std::min(kDeltaChunk, problem_.dim("L") - first_);
      load_chunk();
      if (gates_ > 1) {
        weigh_by_channel();
      } else {
        weigh_by_token();
      }
      decay_lefts();
      if (corrects_) {
        solve_updates();
      }
      for (int64_t i = 0; i < group_; ++i) {
        answer(i, out.at(b_, h_ * group_ + i).slice(first_, count_));
      }
      advance();
    }
    Rows::of(head_of(outputs_.at("final_s"), b_, h_)).write(state_);
  }

 private:
  Rows chunk_of(const char* name, int64_t head) const {
    const Tensor tensor = head_of(problem_.input(name), b_, head);
    const Rows rows = tensor.rank() == 1 ? Rows::of(tensor).transposed() : Rows::of(tensor);
    return rows.slice(first_, count_);
  }

  void load_chunk() {
    for (int64_t i = 0; i < group_; ++i) {
      chunk_of("q", h_ * group_ + i).read(lefts_[i]);
    }
    chunk_of("k", h_).read(lefts_.back());
    transpose(lefts_.back(), count_, width_, plain_keys_);
    chunk_of("v", h_).read(updates_);
    if (corrects_) {
      chunk_of("beta", h_).transposed().read({beta_.data(), kDeltaChunk});
    }
    if (problem_.find("log_decay") != nullptr) {
      chunk_of("log_decay", h_).read(decays_);
      for (int64_t i = 0; i < count_; ++i) {
        std::transform(decays_[i], decays_[i] + gates_, decays_[i],
                       [](float x) { return std::exp(x); });
      }
    }
  }

  int64_t left_count() const { return group_ + (corrects_ ? 1 : 0); }

  // These two set the weights, which are 0 for later tokens, and leave the keys as they have
  // decayed by the chunk's end in `aged_`.
  void weigh_by_token() {
    for (int64_t n = 0; n < left_count(); ++n) {
      multiply({count_, padded(count_), width_, as_is(lefts_[n]), plain_keys_, weights_[n]});
    }
    std::array<float, kDeltaChunk> since = {};
    for (int64_t i = 0; i < count_; ++i) {
      scale_run(decays_[i][0], i, since.data());
      since[i] = 1;
      for (int64_t n = 0; n < left_count(); ++n) {
        float* row = weights_[n][i];
        std::transform(row, row + i, since.begin(), row, std::multiplies());
        std::fill(row + i + 1, row + count_, 0.0F);
      }
    }
    for (int64_t d = 0; d < width_; ++d) {
      std::transform(since.begin(), since.end(), plain_keys_[d], aged_[d], std::multiplies());
    }
  }

  void weigh_by_channel() {
    std::fill_n(aged_.data(), width_ * aged_.stride(), 0.0F);
    for (int64_t i = 0; i < count_; ++i) {
      for (int64_t d = 0; d < width_; ++d) {
        scale_run(decays_[i][d], padded(i), aged_[d]);
        aged_[d][i] = plain_keys_[d][i];
      }
      for (int64_t n = 0; n < left_count(); ++n) {
        multiply({1, padded(count_), width_, as_is(lefts_[n].from(i)), aged_, weights_[n].from(i)});
        std::fill(weights_[n][i] + i + 1, weights_[n][i] + count_, 0.0F);
      }
    }
  }

  // The state has decayed by the time a token reads it. That factor goes to the reader.
  void decay_lefts() {
    std::ranges::fill(from_start_, 1.0F);
    for (int64_t i = 0; i < count_; ++i) {
      if (gates_ == 1) {
        std::ranges::fill(from_start_, flushed(from_start_[0] * decays_[i][0]));
      }
      for (int64_t d = 0; gates_ > 1 && d < width_; ++d) {
        from_start_[d] = flushed(from_start_[d] * decays_[i][d]);
      }
      for (const Buffer& left : lefts_) {
        std::transform(from_start_.begin(), from_start_.end(), left[i], left[i], std::multiplies());
      }
    }
  }

  // Turns the values into updates by forward substitution, which reads no later row.
  void solve_updates() {
    multiply({count_, lanes_, width_, as_is(lefts_.back()), state_, sums_});
    for (int64_t i = 0; i < count_; ++i) {
      const Target known = sums_.from(i);
      if (i > 0) {
        multiply({1, lanes_, i, as_is(weights_.back().from(i)), updates_, known, known});
      }
      std::transform(updates_[i], updates_[i] + lanes_, sums_[i], updates_[i],
                     [beta = beta_[i]](float value, float sum) { return beta * (value - sum); });
    }
  }

  void answer(int64_t reader, const Rows& out) {
    const Buffer& weights = weights_[reader];
    multiply({count_, lanes_, width_, as_is(lefts_[reader]), state_, sums_});
    if (all_finite(updates_, count_, out.width)) {
      multiply({count_, lanes_, count_, as_is(weights), updates_, sums_, sums_});
    } else {
      // 0 times NaN is NaN. Leaving those terms out gives the same bits otherwise.
      for (int64_t i = 0; i < count_; ++i) {
        const Target row = sums_.from(i);
        multiply({1, lanes_, i + 1, as_is(weights.from(i)), updates_, row, row});
      }
    }
    // Adding 0 clears the sign that a later value can leave on a zero.
    std::transform(sums_[0], sums_[count_], sums_[0],
                   [scale = scale_](float sum) { return scale * sum + 0.0F; });
    out.write(sums_);
  }

  void advance() {
    for (int64_t d = 0; d < width_; ++d) {
      scale_run(from_start_[d], lanes_, state_[d]);
    }
    multiply({width_, lanes_, count_, as_is(aged_), updates_, state_, state_});
  }

  int64_t count_gates() const {
    const Tensor* log_decay = problem_.find("log_decay");
    return log_decay != nullptr && log_decay->rank() == 4 ? width_ : 1;
  }

  const Problem& problem_;
  const TensorMap& outputs_;
  int64_t b_;
  int64_t h_;
  int64_t group_ = problem_.dim("Hq") / problem_.dim("H");
  int64_t width_ = problem_.dim("D");
  int64_t lanes_ = padded(problem_.dim("Dv"));
  int64_t gates_ = count_gates();
  bool corrects_ = problem_.find("beta") != nullptr;
  float scale_ = static_cast<float>(problem_.params.real("scale"));
  int64_t first_ = 0;
  int64_t count_ = 0;

  Buffer state_{width_, lanes_, 0};
  Buffer updates_{kDeltaChunk, lanes_, 0};
  Buffer sums_{kDeltaChunk, lanes_, 0};
  Buffer decays_{kDeltaChunk, gates_, 1};
  Buffer plain_keys_;  // transposed, like the next
  Buffer aged_;
  std::vector<Buffer> lefts_;    // the queries of each head, then the keys
  std::vector<Buffer> weights_;  // of each of those against the keys
  std::vector<float> from_start_ = std::vector<float>(width_);
  std::array<float, kDeltaChunk> beta_ = {};
};

}  // namespace

void run_gated_delta(const Problem& problem, const TensorMap& outputs) {
  const int64_t heads = problem.dim("H");
  const double work = static_cast<double>(problem.input("q").size()) * problem.dim("Dv");
  parallel_for(problem.dim("B") * heads, work, [&](int64_t index) {
    DeltaScan(problem, outputs, index / heads, index % heads).run();
  });
}

}  // namespace attncheck::simd
