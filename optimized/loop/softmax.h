#pragma once

#include <limits>

#include "optimized/common/operands.h"
#include "optimized/common/options.h"
#include "optimized/loop/grid.h"

namespace attncheck::loop {

// Everything but q, k and v that decides one head's weights.
template <class T>
struct SoftmaxHead {
  SoftmaxOptions options;
  int64_t query_count;
  int64_t key_count;
  Plane<uint8_t> mask;
  Plane<T> bias;
  T slope = 0;
  T sink = -std::numeric_limits<T>::infinity();

  int64_t position(int64_t query) const;
  std::vector<int64_t> visible_keys(int64_t query) const;

  // Writes one query's result to `out`, which holds zeros, and returns its `lse`.
  T attend(int64_t query, const T* q, const Grid<T>& k, const Grid<T>& v, T* out) const;
};

}  // namespace attncheck::loop
