// Weights laid out for products, and the blocks of tokens that go through them.
#pragma once

#include <functional>

#include "optimized/simd/rows.h"

namespace attncheck::simd {

// y = x·weightᵀ + bias
class Projection {
 public:
  explicit Projection(const Rows& weight, const Tensor* bias = nullptr);
  explicit Projection(const Tensor& weight, const Tensor* bias = nullptr)
      : Projection(Rows::of(weight), bias) {}

  int64_t inputs() const { return inputs_; }
  int64_t outputs() const { return outputs_; }

  // Writes padded(outputs()) columns.
  void apply(Source x, int64_t rows, Target y, Upcoming upcoming = {}) const;

 private:
  int64_t inputs_;
  int64_t outputs_;
  Buffer panels_;  // weightᵀ, cut into panels of columns that lie one after another
  Buffer bias_;
};

// Sixteen blocks of a product use each panel of weights while it is in the second-level cache.
inline constexpr int64_t kRowBlock = 96;

// Calls `task(first, count)` in parallel on blocks of up to kRowBlock rows.
void for_each_row_block(int64_t rows, double work_per_row,
                        const std::function<void(int64_t, int64_t)>& task);

// Copies rows `first` and up of a matrix [B·L, H·D] to their heads, after `skip` rows of each.
void scatter_to_heads(Source block, int64_t first, int64_t count, int64_t head_count, int64_t skip,
                      const Heads& heads);
// The way back, with no rows skipped.
void gather_from_heads(const Heads& heads, int64_t head_count, int64_t first, int64_t count,
                       Target block);

}  // namespace attncheck::simd
