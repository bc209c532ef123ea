#include "optimized/simd/rope.h"

#include <algorithm>
#include <cmath>

#include "optimized/common/operands.h"
#include "optimized/common/parallel.h"
#include "optimized/simd/kernels.h"

namespace attncheck::simd {
namespace {

// Consecutive positions step by a product in place of a sine and a cosine. Starting afresh this
// often keeps the drift near 1e-14, far below the rounding to f32.
constexpr int64_t kRun = 64;

struct Turn {
  double cosine;
  double sine;

  static Turn by(double angle) { return {std::cos(angle), std::sin(angle)}; }
  Turn then(const Turn& next) const {
    return {cosine * next.cosine - sine * next.sine, sine * next.cosine + cosine * next.sine};
  }
};

}  // namespace

Rotation::Rotation(const RopeOptions& options, int64_t length, const double* positions)
    : pairs_(options.rotary_dim / 2),
      interleaved_(options.interleaved),
      cosines_(Buffer::uninitialized(length, pairs_)),
      sines_(Buffer::uninitialized(length, pairs_)) {
  std::vector<double> frequencies(pairs_);
  std::vector<Turn> steps(pairs_);
  for (int64_t pair = 0; pair < pairs_; ++pair) {
    frequencies[pair] = std::pow(options.base, -static_cast<double>(pair) / pairs_);
    steps[pair] = Turn::by(frequencies[pair]);
  }
  // A turn in double costs about as much as this many multiply-adds in vectors.
  constexpr double kWorkPerTurn = 32;
  parallel_runs(blocks_of(kRun, length), kWorkPerTurn * length * pairs_, [&](int64_t run) {
    std::vector<Turn> turns(pairs_);
    double previous = 0;
    for (int64_t token = run * kRun; token < std::min(length, (run + 1) * kRun); ++token) {
      const double position =
          (positions != nullptr ? positions[token] : token) + options.position_offset;
      const bool follows = token % kRun != 0 && position - previous == 1;
      for (int64_t pair = 0; pair < pairs_; ++pair) {
        turns[pair] =
            follows ? turns[pair].then(steps[pair]) : Turn::by(position * frequencies[pair]);
        cosines_[token][pair] = static_cast<float>(turns[pair].cosine);
        sines_[token][pair] = static_cast<float>(turns[pair].sine);
      }
      previous = position;
    }
  });
}

void Rotation::apply(int64_t token, float* x) const {
  const float* cosines = cosines_[token];
  const float* sines = sines_[token];
  const auto turn = [&](int64_t pair, float& first, float& second) {
    const float a = first;
    const float b = second;
    first = a * cosines[pair] - b * sines[pair];
    second = b * cosines[pair] + a * sines[pair];
  };
  if (interleaved_) {
    for (int64_t pair = 0; pair < pairs_; ++pair) {
      turn(pair, x[2 * pair], x[2 * pair + 1]);
    }
  } else {
    for (int64_t pair = 0; pair < pairs_; ++pair) {
      turn(pair, x[pair], x[pair + pairs_]);
    }
  }
}

void run_rope(const Problem& problem, const TensorMap& outputs) {
  const RopeOptions options = RopeOptions::from(problem.params);
  const std::vector<double> positions = values_or<double>(problem.find("positions"), 0, 0);
  const Heads x = Heads::of(problem.input("x"));
  const Heads out = Heads::of(outputs.at("out"));
  const int64_t length = x.first.count;
  const int64_t heads = problem.dim("H");
  const int64_t runs = blocks_of(kRun, length);
  parallel_for(problem.dim("B") * runs, problem.input("x").size(), [&](int64_t index) {
    const int64_t b = index / runs;
    const int64_t first = index % runs * kRun;
    const int64_t count = std::min(kRun, length - first);
    RopeOptions own = options;
    own.position_offset += positions.empty() ? first : 0;
    const Rotation rotation(own, count,
                            positions.empty() ? nullptr : &positions[b * length + first]);
    const Buffer tile = Buffer::uninitialized(count, x.first.width);
    for (int64_t h = 0; h < heads; ++h) {
      x.at(b, h).slice(first, count).read(tile);
      for (int64_t token = 0; token < count; ++token) {
        rotation.apply(token, tile[token]);
      }
      out.at(b, h).slice(first, count).write(tile);
    }
  });
}

}  // namespace attncheck::simd
