#pragma once

#include "optimized/common/operands.h"
#include "optimized/common/options.h"
#include "optimized/common/parallel.h"
#include "optimized/loop/grid.h"

namespace attncheck::loop {

// One head's mask, and its keys and values: the past ones before a call, and all after it.
template <class T>
struct HeadCache {
  Grid<T> keys;
  Grid<T> values;
  Plane<uint8_t> mask;
};

template <class T>
class Hybrid {
 public:
  Hybrid(const Scope& weights, const Params& params);

  // One sequence.
  Grid<T> operator()(const Grid<T>& x, std::vector<HeadCache<T>>& caches) const;
  Grid<T> operator()(const Grid<T>& x) const;

 private:
  HybridOptions options_;
  Grid<T> query_weight_;
  Grid<T> key_weight_;
  Grid<T> value_weight_;
  Grid<T> out_weight_;
  Grid<T> router_weight_;
  Grid<T> router_bias_;
};

// Calls `layer(x, caches)` on each batch item, and writes its result and its caches.
template <class T, class Layer>
void run_with_caches(const Problem& problem, const TensorMap& outputs, const Layer& layer) {
  const Tensor& x = problem.input("x");
  const Planes<uint8_t> mask(problem.find("mask"));
  const double work = static_cast<double>(x.size()) * (x.dim(-1) + problem.dim("P+L"));
  parallel_for(problem.dim("B"), work, [&](int64_t b) {
    const auto past = [&](const char* name, int64_t h) {
      const Tensor* tensor = problem.find(name);
      return tensor != nullptr ? Grid<T>(head_of(*tensor, b, h)) : Grid<T>(0, problem.dim("D"));
    };
    std::vector<HeadCache<T>> caches(problem.dim("H"));
    for (int64_t h = 0; h < std::ssize(caches); ++h) {
      caches[h] = {past("past_k", h), past("past_v", h), mask.at(b, h)};
    }
    layer(Grid<T>(x.select(0, b)), caches).write_to(outputs.at("out").select(0, b));
    for (int64_t h = 0; h < std::ssize(caches); ++h) {
      caches[h].keys.write_to(head_of(outputs.at("present_k"), b, h));
      caches[h].values.write_to(head_of(outputs.at("present_v"), b, h));
    }
  });
}

}  // namespace attncheck::loop
