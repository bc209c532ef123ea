// glibc's tanhf takes three times as long as its exp in double.
#pragma once

#include <cmath>

namespace attncheck {

inline double quick_tanh(double x) {
  return std::tanh(x);
}

inline float quick_tanh(float x) {
  // Below this tanh(x) rounds to x. Above it the subtraction leaves 41 bits.
  constexpr float kLinearUpTo = 0x1p-12F;
  if (std::abs(x) < kLinearUpTo) {
    return x;
  }
  const double falling = std::exp(-2.0 * std::abs(x));
  return std::copysign(static_cast<float>((1 - falling) / (1 + falling)), x);
}

}  // namespace attncheck
