// A big problem of a core, made of a few original heads and batch items and of copies of them. In
// each copy the channels of D and of Dv are rotated, and those of Dv that wrap around change sign.
// No formula notices either, so the answers and their budgets are copies too, and yet an original
// has 2·Dv copies before two hold the same numbers in the same places.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "core/problem.h"
#include "reference/allowance.h"

namespace attncheck::reference {

class Copies {
 public:
  // `batch` and `key_heads` are at least those of the originals, and 1 only where those are.
  Copies(Problem originals, int64_t batch, int64_t key_heads, uint64_t seed);

  const Problem& originals() const { return originals_; }

  // `spec` is one of the originals'.
  Shape whole_shape(const TensorSpec& spec) const;
  Case whole_case() const;

  // Not so for the gradient of an input that the copies share, which is a sum over them.
  bool answers_are_copies() const;
  TensorMap whole_outputs(const TensorMap& outputs) const;
  Allowances whole_allowances(const Allowances& allowances) const;

 private:
  // Consecutive elements of a whole tensor, and their row-major place in the original one.
  struct Run {
    int64_t to;
    int64_t from;
    int64_t count;
    bool negated;
  };

  // How many of these heads each key head has.
  int64_t group_along(const std::string& heads) const;
  const Shape* sources_along(const TensorSpec& spec, size_t axis) const;
  int64_t turn_of(const TensorSpec& spec, const Shape& index) const;
  void for_each_run(const TensorSpec& spec, const std::function<void(const Run&)>& visit) const;
  Tensor whole_tensor(const TensorSpec& spec, const Tensor& original) const;
  Allowance whole_allowance(const TensorSpec& spec, const Allowance& original) const;

  Problem originals_;
  std::string key_heads_;  // the dimension's name
  // By batch item and key head, how far its channels are rotated: one more for each further copy.
  Shape turns_;
  // By dimension, the original of each index.
  std::map<std::string, Shape, std::less<>> sources_;
};

}  // namespace attncheck::reference
