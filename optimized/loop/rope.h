#pragma once

#include <cmath>

#include "optimized/common/options.h"

namespace attncheck::loop {

// Turns one token's channels in place.
template <class T>
void rotate(const RopeOptions& options, double position, T* x) {
  const int64_t pairs = options.rotary_dim / 2;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const double frequency = std::pow(options.base, -static_cast<double>(pair) / pairs);
    const double angle = (position + options.position_offset) * frequency;
    const auto cosine = static_cast<T>(std::cos(angle));
    const auto sine = static_cast<T>(std::sin(angle));
    const auto [first, second] = options.channels_of(pair);
    const T a = x[first];
    const T b = x[second];
    x[first] = a * cosine - b * sine;
    x[second] = b * cosine + a * sine;
  }
}

}  // namespace attncheck::loop
