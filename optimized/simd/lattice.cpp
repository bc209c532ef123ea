#include "optimized/simd/lattice.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "optimized/common/operands.h"
#include "optimized/common/options.h"

namespace attncheck::simd {

std::vector<uint8_t> presence_of(const Tensor* valid, int64_t cells) {
  const std::vector<float> values = values_or<float>(valid, cells, 1);
  return {values.begin(), values.end()};
}

Lines Lines::along(const Shape& axes, int64_t axis) {
  return {axes[axis], row_major_strides(axes)[axis], element_count(axes) / axes[axis]};
}

std::vector<float*> row_starts(Target tile, int64_t rows) {
  std::vector<float*> starts(rows);
  for (int64_t row = 0; row < rows; ++row) {
    starts[row] = tile[row];
  }
  return starts;
}

LineKernel::LineKernel(int64_t length) : weights_(length, length, 0), lane_values_(3, length, 0) {}

void LineKernel::take_rows(Source from, std::span<const int64_t> places, int64_t lanes) const {
  for (int64_t key = 0; key < std::ssize(places); ++key) {
    for (int64_t lane = 0; lane < lanes; lane += kLanes) {
      // A fixed size, which the compiler copies without a call.
      std::memcpy(weights_[key] + lane, from[places[key]] + lane, kLanes * sizeof(float));
    }
  }
}

void LineKernel::exponentiate(int64_t keys, int64_t lanes) const {
  const OnlineSoftmax state{1, lane_values_[0], lane_values_[1], lane_values_[2]};
  std::fill_n(state.highest, padded(lanes), -INFINITY);
  simd::exponentiate(state, weights_, keys, padded(lanes));
}

const float* LineKernel::renormalize(int64_t keys, int64_t lanes) const {
  float* sums = lane_values_[0];
  float* magnitudes = lane_values_[1];
  float* divisors = lane_values_[2];
  sum_lanes(weights_, keys, padded(lanes), sums, magnitudes);
  for (int64_t lane = 0; lane < padded(lanes); ++lane) {
    const float sum = sums[lane];
    const float limit = static_cast<float>(kCancellationThreshold) * magnitudes[lane];
    divisors[lane] = std::abs(sum) <= limit ? 1 : sum;
  }
  divide_lanes(weights_, keys, padded(lanes), divisors);
  return sums;
}

void LineKernel::apply(int64_t keys, int64_t lanes, Source values, int64_t width,
                       Target out) const {
  multiply({lanes, padded(width), keys, transposed(weights_), values, out});
}

}  // namespace attncheck::simd
