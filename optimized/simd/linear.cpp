#include "optimized/simd/linear.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "optimized/common/parallel.h"
#include "optimized/simd/kernels.h"
#include "optimized/simd/visible_sum.h"

namespace attncheck::simd {
namespace {

// The triangle's cost grows with the chunk, and two vectors are the fewest that keep a product
// busy.
constexpr int64_t kChunk = 32;

constexpr std::array<float, kChunk> kOffsets = [] {
  std::array<float, kChunk> offsets = {};
  for (int64_t lane = 0; lane < kChunk; ++lane) {
    offsets[lane] = static_cast<float>(lane);
  }
  return offsets;
}();

// One head's part of `s` or `z`, whose last `own_axes` axes are its own.
Rows state_rows(const Tensor& tensor, int own_axes, int64_t batch, int64_t level, int64_t head) {
  Tensor part = tensor.select(0, batch);
  if (part.rank() > own_axes + 1) {
    part = part.select(0, level);
  }
  return Rows::of(part.select(0, head));
}

}  // namespace

LinearScan::LinearScan(const LinearOptions& options, const std::vector<Level>& levels,
                       int64_t length, int64_t key_width, int64_t value_width)
    : options_(options), levels_(levels), key_width_(key_width), value_width_(value_width) {
  const int64_t chunk = std::min(kChunk, length);
  for (size_t level = 0; level < levels.size(); ++level) {
    states_.emplace_back(value_width + 1, key_width, 0);
  }
  queries_ = Buffer(key_width, chunk, 0);
  query_features_ = Buffer::uninitialized(key_width, chunk);
  sums_ = Buffer(value_width + 1, chunk, 0);
  level_sums_ = Buffer(value_width + 1, chunk, 0);
  keys_ = Buffer(chunk, key_width, 0);
  key_features_ = Buffer::uninitialized(chunk, key_width);
  values_ = Buffer(chunk, value_width + 1, 1);
  weights_ = Buffer::uninitialized(chunk, chunk);
}

void LinearScan::load(const StateTensors& states, int64_t batch, int64_t head) {
  for (int64_t level = 0; level < std::ssize(levels_); ++level) {
    if (states.s != nullptr) {
      state_rows(*states.s, 2, batch, level, head).read_transposed(states_[level]);
    }
    if (states.z != nullptr) {
      state_rows(*states.z, 1, batch, level, head).read(states_[level].from(value_width_));
    }
  }
}

void LinearScan::store(const StateTensors& states, int64_t batch, int64_t head) const {
  for (int64_t level = 0; level < std::ssize(levels_); ++level) {
    if (states.s != nullptr) {
      state_rows(*states.s, 2, batch, level, head).write_transposed(states_[level]);
    }
    if (states.z != nullptr) {
      state_rows(*states.z, 1, batch, level, head).write(states_[level].from(value_width_));
    }
  }
}

void LinearScan::load_chunk(const Rows& k, const Rows& v) {
  k.read(keys_);
  v.read(values_);
}

void LinearScan::map_keys(size_t level, int64_t count) const {
  map_features({options_.elu1, levels_[level].offset}, keys_.data(), count * keys_.stride(),
               key_features_.data());
}

void LinearScan::add_chunk_to_state(size_t level, int64_t count) const {
  const Buffer& state = states_[level];
  multiply(
      {value_width_ + 1, state.stride(), count, transposed(values_), key_features_, state, state},
      next_.k);
}

void LinearScan::add_own_chunk(Target sums, int64_t count) const {
  const int64_t lanes = padded(count);
  const ScoreEdit causal{.hidden = 0, .offsets = kOffsets.data(), .lowest = -kChunk, .highest = 0};
  multiply({count, lanes, key_width_, as_is(key_features_), query_features_, weights_}, next_.v);
  edit_scores(causal, weights_, count, lanes);
  add_visible(
      {weights_, values_, count, count, value_width_}, causal, ValueSums::by_channel(sums),
      [&](Source finite) {
        multiply({value_width_, lanes, count, transposed(finite), weights_, sums, sums}, next_.q);
      });
  std::array<float, kChunk> totals;
  std::array<float, kChunk> magnitudes;
  sum_lanes(weights_, count, lanes, totals.data(), magnitudes.data());
  add_scaled(totals.data(), 1, count, sums[value_width_]);
}

void LinearScan::normalize(Target sums, int64_t count) const {
  std::array<float, kChunk> divisors;
  divisors.fill(1);
  for (int64_t lane = 0; lane < count; ++lane) {
    const float denominator = sums[value_width_][lane];
    if (options_.normalize == LinearOptions::Normalize::none) {
      break;
    }
    if (options_.normalize == LinearOptions::Normalize::epsilon) {
      divisors[lane] = denominator + static_cast<float>(options_.epsilon);
    } else if (std::abs(denominator) <= kGuardThreshold) {
      for (int64_t channel = 0; channel < value_width_; ++channel) {
        sums[channel][lane] = 0;
      }
    } else {
      divisors[lane] = denominator + static_cast<float>(kGuardEpsilon);
    }
  }
  divide_lanes(sums, value_width_, padded(count), divisors.data());
}

void LinearScan::answer_chunk(const Rows& q, const Rows& out) {
  const bool single = levels_.size() == 1 && levels_[0].share == 1;
  const Buffer& sums = single ? sums_ : level_sums_;
  const int64_t sum_count = value_width_ * sums_.stride();
  if (!single) {
    std::fill_n(sums_.data(), sum_count, 0.0F);
  }
  q.read_transposed(queries_);
  for (size_t level = 0; level < levels_.size(); ++level) {
    map_features({options_.elu1, levels_[level].offset, static_cast<float>(options_.scale)},
                 queries_.data(), key_width_ * queries_.stride(), query_features_.data());
    multiply({value_width_ + 1, padded(q.count), key_width_, as_is(states_[level]), query_features_,
              sums},
             next_.out);
    if (options_.causal) {
      map_keys(level, q.count);
      add_own_chunk(sums, q.count);
      add_chunk_to_state(level, q.count);
    }
    normalize(sums, q.count);
    if (!single) {
      add_scaled(sums.data(), levels_[level].share, sum_count, sums_.data());
    }
  }
  out.write_transposed(sums_);
}

void LinearScan::absorb(const Rows& k, const Rows& v) {
  for (int64_t first = 0; first < k.count; first += kChunk) {
    const int64_t count = std::min(kChunk, k.count - first);
    next_ = {.k = k.upcoming(first + kChunk, kChunk)};
    load_chunk(k.slice(first, count), v.slice(first, count));
    for (size_t level = 0; level < levels_.size(); ++level) {
      map_keys(level, count);
      add_chunk_to_state(level, count);
    }
  }
}

void LinearScan::attend(const Rows& q, const Rows& k, const Rows& v, const Rows& out) {
  if (!options_.causal) {
    absorb(k, v);
  }
  for (int64_t first = 0; first < q.count; first += kChunk) {
    const int64_t count = std::min(kChunk, q.count - first);
    const int64_t next = first + kChunk;
    next_ = {q.upcoming(next, kChunk), k.upcoming(next, kChunk), v.upcoming(next, kChunk),
             out.upcoming(first, kChunk)};
    if (options_.causal) {
      load_chunk(k.slice(first, count), v.slice(first, count));
    }
    answer_chunk(q.slice(first, count), out.slice(first, count));
  }
}

void run_linear(const Problem& problem, const TensorMap& outputs) {
  const LinearOptions options = LinearOptions::from(problem.params);
  const std::vector<Level> levels = {{static_cast<float>(options.offset)}};
  const Heads q = Heads::of(problem.input("q"));
  const Heads k = Heads::of(problem.input("k"));
  const Heads v = Heads::of(problem.input("v"));
  const Heads out = Heads::of(outputs.at("out"));
  const int64_t heads = problem.dim("H");
  const double work = static_cast<double>(problem.input("q").size()) * v.first.width;
  parallel_for(problem.dim("B") * heads, work, [&](int64_t index) {
    const int64_t b = index / heads;
    const int64_t h = index % heads;
    LinearScan scan(options, levels, q.first.count, k.first.width, v.first.width);
    scan.load({problem.find("state_s"), problem.find("state_z")}, b, h);
    scan.attend(q.at(b, h), k.at(b, h), v.at(b, h), out.at(b, h));
    scan.store({&outputs.at("final_s"), &outputs.at("final_z")}, b, h);
  });
}

}  // namespace attncheck::simd
