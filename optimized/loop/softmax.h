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

  // From q·k to the score, and the derivative of that.
  T score(int64_t query, int64_t key, T product) const;
  T score_slope(T product) const;

  // Writes one query's result to `out`, which holds zeros, and returns its `lse`.
  T attend(int64_t query, const T* q, const Grid<T>& k, const Grid<T>& v, T* out) const;
};

// The heads of a case of the variant `softmax`.
template <class T>
class SoftmaxHeads {
 public:
  explicit SoftmaxHeads(const Problem& problem)
      : options_(SoftmaxOptions::from(problem.params)),
        query_count_(problem.dim("Lq")),
        mask_(problem.find("mask")),
        bias_(problem.find("bias")),
        key_counts_(values_or<double>(problem.find("kv_len"), problem.dim("B"), problem.dim("Lk"))),
        slopes_(values_or<T>(problem.find("alibi_slopes"), problem.dim("Hq"), 0)),
        sinks_(values_or<T>(problem.find("sinks"), problem.dim("Hq"), -INFINITY)) {}

  SoftmaxHead<T> at(int64_t b, int64_t h) const {
    return {.options = options_,
            .query_count = query_count_,
            .key_count = static_cast<int64_t>(key_counts_[b]),
            .mask = mask_.at(b, h),
            .bias = bias_.at(b, h),
            .slope = slopes_[h],
            .sink = sinks_[h]};
  }

 private:
  SoftmaxOptions options_;
  int64_t query_count_;
  Planes<uint8_t> mask_;
  Planes<T> bias_;
  std::vector<double> key_counts_;
  std::vector<T> slopes_;
  std::vector<T> sinks_;
};

}  // namespace attncheck::loop
