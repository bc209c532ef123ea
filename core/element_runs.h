// A tensor as runs of evenly spaced elements, which are converted many at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "core/tensor.h"

namespace attncheck {

struct ElementRun {
  DType dtype;
  std::byte* data;
  int64_t count;
  int64_t stride = 1;
  int64_t position = 0;  // of the first, in row-major order

  ElementRun part(int64_t first, int64_t length) const {
    return {dtype, data + first * stride * byte_size(dtype), length, stride, position + first};
  }
};

// In row-major order, and as few as the strides allow.
void for_each_run(const Tensor& tensor, const std::function<void(const ElementRun&)>& visit);

// From the index of a row's first element to that of the next row's.
inline void step_to_next_row(Shape& index, const Shape& shape) {
  for (int axis = static_cast<int>(shape.size()) - 2; axis >= 0; --axis) {
    if (++index[axis] < shape[axis]) {
      return;
    }
    index[axis] = 0;
  }
}

// T is float or double.
template <class T>
void read_run(const ElementRun& run, T* values);
template <class T>
void write_run(const ElementRun& run, const T* values);

// Visits all values in row-major order, a few at a time, so that they stay in the cache.
void for_each_values(const Tensor& tensor,
                     const std::function<void(std::span<const double>, int64_t position)>& visit);

// The largest finite |x|, or 0.
double largest_finite(const Tensor& tensor);

}  // namespace attncheck
