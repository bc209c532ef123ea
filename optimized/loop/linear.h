#pragma once

#include "optimized/common/options.h"
#include "optimized/loop/grid.h"

namespace attncheck::loop {

template <class T>
T feature(const LinearOptions& options, T x) {
  const T shifted = x + static_cast<T>(options.offset);
  return options.elu1 ? elu1(shifted) : shifted;
}

template <class T>
T normalized(const LinearOptions& options, T numerator, T denominator) {
  if (options.normalize == LinearOptions::Normalize::none) {
    return numerator;
  }
  if (options.normalize == LinearOptions::Normalize::epsilon) {
    return numerator / (denominator + static_cast<T>(options.epsilon));
  }
  if (std::abs(denominator) <= kGuardThreshold) {
    return 0;
  }
  return numerator / (denominator + static_cast<T>(kGuardEpsilon));
}

// One head of linear attention. `s` [D,Dv] and `z` [D] go from the initial to the final state.
template <class T>
Grid<T> linear_attention(const LinearOptions& options, const Grid<T>& q, const Grid<T>& k,
                         const Grid<T>& v, T* s, T* z);

}  // namespace attncheck::loop
