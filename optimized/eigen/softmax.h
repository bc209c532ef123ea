#pragma once

#include <limits>

#include "optimized/common/operands.h"
#include "optimized/common/options.h"
#include "optimized/eigen/matrix.h"

namespace attncheck::eigen {

// A block of queries, and the run of keys that holds all that they see.
struct Window {
  Index first_query;
  Index first_key;
  Flags visible;
};

template <class T>
struct Attended {
  Matrix<T> out;
  Column<T> lse;
};

// Everything but q, k and v that decides one head's weights.
template <class T>
struct SoftmaxHead {
  SoftmaxOptions options;
  Index query_count;
  Index key_count;
  Plane<uint8_t> mask;
  Plane<T> bias;
  T slope = 0;
  T sink = -std::numeric_limits<T>::infinity();

  Window window_at(Index first_query) const;
  Attended<T> attend(const Window& window, const Matrix<T>& q, const Matrix<T>& k,
                     const Matrix<T>& v) const;
};

}  // namespace attncheck::eigen
