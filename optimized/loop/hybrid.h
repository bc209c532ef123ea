#pragma once

#include "optimized/common/operands.h"
#include "optimized/common/options.h"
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

}  // namespace attncheck::loop
