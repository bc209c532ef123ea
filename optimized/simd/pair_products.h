// Attention's two products on bf16 pairs, for one block of queries. The weights are rounded to bf16
// for the second, as `strict` allows an operand to be. Their total is not.
#pragma once

#include "optimized/simd/attention.h"

namespace attncheck::simd {

class PairProducts {
 public:
  // Never from the values, so that nothing hidden can change a result's bits.
  static bool serve(const Attention& attention);

  // `queries` is [key_width, lanes], and must outlive this.
  PairProducts(Source queries, int64_t lanes, int64_t key_width, int64_t value_width);

  // scores = keys·queries, for up to a tile of keys.
  void score(KeyRows& keys, int64_t first, int64_t count, Target scores, Upcoming upcoming) const;

  // sums = valuesᵀ·weights + sums ⊙ rescales
  void add_values(Source values, Source weights, int64_t count, Target sums, const float* rescales,
                  Upcoming upcoming) const;

 private:
  Source queries_;
  int64_t lanes_;
  int64_t key_width_;
  int64_t value_width_;
  Buffer query_pairs_;  // these two pair channels
  Buffer key_pairs_;
  Buffer value_pairs_;  // and these two keys
  Buffer weight_pairs_;
};

}  // namespace attncheck::simd
