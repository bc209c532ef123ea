// The values of the vectors' inputs. They use integer hashes and IEEE arithmetic alone, so every
// platform gets the same bits. The gate has generators of its own, which are free to change.
#pragma once

#include <functional>
#include <vector>

#include "core/tensor.h"

namespace attncheck::golden {

// One element of a tensor that is being filled. Axes count from the end: -1 is the last.
struct Place {
  const Shape& index;
  const Shape& shape;
  uint64_t bits;

  int64_t operator[](int axis) const { return index.end()[axis]; }
  int64_t size(int axis) const { return shape.end()[axis]; }
  double root_of_size(int axis) const;

  // In [0, 1).
  double uniform() const;
  // Close to a standard normal.
  double normal() const;
};

using Pattern = std::function<double(const Place&)>;

Tensor fill_tensor(DType dtype, const Shape& shape, uint64_t seed, const Pattern& pattern);

Pattern normal(double deviation = 1, double mean = 0);
Pattern uniform(double least, double most);
Pattern all(double value);

// The values in turn along the last axis.
Pattern cycle(const std::vector<double>& values);

// A matrix that keeps the size of what it multiplies, times `gain`.
Pattern weights(double gain = 1);

// As `v`, it makes `out` the attention matrix, with keys folded modulo the channels.
Pattern one_hot();

// 1 with this probability, else 0.
Pattern share(double probability);

// `pattern`, but `value` wherever the test holds.
Pattern except(const Pattern& pattern, double value, const std::function<bool(const Place&)>& test);

}  // namespace attncheck::golden
