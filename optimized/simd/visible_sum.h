// Keeping hidden values out of a product in which their weights are 0.
#pragma once

#include <cmath>

#include "optimized/simd/rows.h"

namespace attncheck::simd {

// A tile of weights [keys, queries] and its values [keys, width].
struct WeightedValues {
  Source weights;
  Source values;
  int64_t keys;
  int64_t queries;
  int64_t width;
};

// A sum for each channel and query, in either order.
struct ValueSums {
  float* data;
  int64_t channel_stride;
  int64_t query_stride;

  static ValueSums by_channel(Target tile) { return {tile.data, tile.stride, 1}; }
  static ValueSums by_query(Target tile) { return {tile.data, 1, tile.stride}; }

  float& at(int64_t channel, int64_t query) const {
    return data[channel * channel_stride + query * query_stride];
  }
};

// Calls `add_product(values)`, which adds valuesᵀ·weights to `sums`. Since 0 times NaN is NaN,
// values that are not finite are 0 there, and are added afterwards for the queries that see them.
// The other queries thus get the same bits whatever is hidden.
template <class AddProduct>
void add_visible(const WeightedValues& tile, const ScoreEdit& edit, ValueSums sums,
                 const AddProduct& add_product) {
  if (all_finite(tile.values, tile.keys, tile.width)) {
    add_product(tile.values);
    return;
  }
  const Buffer finite(tile.keys, tile.width, 0);
  for (int64_t key = 0; key < tile.keys; ++key) {
    for (int64_t channel = 0; channel < tile.width; ++channel) {
      const float value = tile.values[key][channel];
      finite[key][channel] = std::isfinite(value) ? value : 0;
    }
  }
  add_product(finite);
  for (int64_t key = 0; key < tile.keys; ++key) {
    if (all_finite(tile.values.from(key), 1, tile.width)) {
      continue;
    }
    for (int64_t query = 0; query < tile.queries; ++query) {
      const int64_t channels = edit.shows(key, query) ? tile.width : 0;
      for (int64_t channel = 0; channel < channels; ++channel) {
        if (const float value = tile.values[key][channel]; !std::isfinite(value)) {
          sums.at(channel, query) += tile.weights[key][query] * value;
        }
      }
    }
  }
}

}  // namespace attncheck::simd
