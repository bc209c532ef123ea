// A big problem that is made of two small ones, repeated along some dimensions in no regular order.
// Their answers judge it, and an index that wraps or is cut short lands on the wrong one.
#pragma once

#include <array>
#include <memory>

#include "properties/checks/trial.h"

namespace attncheck {

class Repetition {
 public:
  // The repeats of `block` along `dims` must not affect each other.
  Repetition(const Problem& block, Names dims, int64_t repeats, const Limits& limits);

  // The sizes that `build` would give.
  static Dims dims_after(const Problem& block, const Names& dims, int64_t repeats);

  // Of its inputs and outputs.
  double bytes() const;
  Problem build() const;

  // Judges every output that has one of the dimensions. The others are sums over the repeats.
  void expect_right(Trial& trial, const TensorMap& got, const std::string& when) const;

 private:
  std::optional<int> repeated_axis(const TensorSpec& spec) const;
  Tensor repeated(const TensorSpec& spec, int axis) const;
  void expect_output_right(Trial& trial, const TensorSpec& spec, const Tensor& got,
                           const std::string& when) const;

  Names dims_;
  int64_t repeats_;
  std::array<std::shared_ptr<Expectation>, 2> blocks_;
};

}  // namespace attncheck
