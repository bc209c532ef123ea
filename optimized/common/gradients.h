// Collecting the gradients of softmax's options, to which several heads may add.
#pragma once

#include <vector>

#include "core/problem.h"

namespace attncheck {

template <class T>
class OptionGradients {
 public:
  explicit OptionGradients(const Problem& problem)
      : slopes(size_of(problem, "alibi_slopes")),
        sinks(size_of(problem, "sinks")),
        bias(size_of(problem, "bias")) {
    if (!slopes.empty() && problem.input("alibi_slopes").rank() == 2) {
      slope_step_ = problem.dim("Hq");
    }
    if (const Tensor* tensor = problem.find("bias")) {
      const Shape strides = row_major_strides(tensor->shape());
      for (int axis = 0; axis < tensor->rank(); ++axis) {
        steps_[4 - tensor->rank() + axis] = tensor->dim(axis) == 1 ? 0 : strides[axis];
      }
    }
  }

  // If so, the heads must run in turn, so that the sums have one order.
  bool any() const { return !slopes.empty() || !sinks.empty() || !bias.empty(); }

  // `gradient` is that of the score of a query and a key, which lie `distance` apart.
  void add(int64_t b, int64_t h, int64_t query, int64_t key, int64_t distance, T gradient) {
    if (!bias.empty()) {
      bias[b * steps_[0] + h * steps_[1] + query * steps_[2] + key * steps_[3]] += gradient;
    }
    if (!slopes.empty()) {
      slopes[b * slope_step_ + h] -= gradient * static_cast<T>(distance);
    }
  }

  void write_to(const TensorMap& outputs) const {
    const auto write = [&](const char* name, const std::vector<T>& values) {
      if (!values.empty()) {
        outputs.at(name).assign(values);
      }
    };
    write("grad.alibi_slopes", slopes);
    write("grad.sinks", sinks);
    write("grad.bias", bias);
  }

  // Each is empty if the case lacks it.
  std::vector<T> slopes;
  std::vector<T> sinks;
  std::vector<T> bias;

 private:
  static int64_t size_of(const Problem& problem, const char* name) {
    const Tensor* tensor = problem.find(name);
    return tensor != nullptr ? tensor->size() : 0;
  }

  int64_t steps_[4] = {};
  int64_t slope_step_ = 0;
};

}  // namespace attncheck
