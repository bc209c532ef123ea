// Tensors of pseudo-random values. An element depends on its index and not on the shape, so a
// shrunk case keeps its values. No math library is involved: every platform gets the same bits.
#pragma once

#include <functional>

#include "core/hash.h"
#include "core/tensor.h"

namespace attncheck {

class Element {
 public:
  Element(const Shape& index, uint64_t bits) : index_(index), bits_(bits) {}

  // The index on an axis. Negative axes count from the end.
  int64_t operator[](int axis) const { return index_[axis < 0 ? axis + std::ssize(index_) : axis]; }

  // In [0, 1).
  double uniform() const { return (signed_unit(bits_) + 1) / 2; }
  // In [0, count).
  int64_t below(int64_t count) const { return static_cast<int64_t>(bits_ % count); }
  // Close to a standard normal: the sum of four uniform variables.
  double normal() const;

 private:
  const Shape& index_;
  uint64_t bits_;
};

using Fill = std::function<double(const Element&)>;

Fill gaussian(double deviation = 1, double mean = 0);
Fill constant(double value);

// 1 where the index on the last axis equals that on the one before, modulo `width`.
Fill one_hot(int64_t width);

Tensor make_tensor(DType dtype, const Shape& shape, uint64_t seed, const Fill& fill);

}  // namespace attncheck
