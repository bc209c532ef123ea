// Linear attention a chunk at a time: a chunk sees itself through a small triangle of weights and
// all earlier tokens through the state. As in attention.h, each query has a lane.
#pragma once

#include <vector>

#include "optimized/common/options.h"
#include "optimized/simd/rows.h"

namespace attncheck::simd {

// The result is the sum over the levels of share × attention with that offset.
struct Level {
  float offset = 0;
  float share = 1;
};

// The states of all heads, as tensors [B,(N,)H,D,Dv] and [B,(N,)H,D]. Null ones are left out.
struct StateTensors {
  const Tensor* s = nullptr;
  const Tensor* z = nullptr;
};

// One head.
class LinearScan {
 public:
  // Ignores `options.offset`. No run of tokens will be longer than `length`.
  LinearScan(const LinearOptions& options, const std::vector<Level>& levels, int64_t length,
             int64_t key_width, int64_t value_width);

  void load(const StateTensors& states, int64_t batch, int64_t head);
  void store(const StateTensors& states, int64_t batch, int64_t head) const;

  // Adds tokens to the state.
  void absorb(const Rows& k, const Rows& v);
  // Adds tokens to the state and answers their queries.
  void attend(const Rows& q, const Rows& k, const Rows& v, const Rows& out);

 private:
  void load_chunk(const Rows& k, const Rows& v);
  void map_keys(size_t level, int64_t count) const;
  void add_chunk_to_state(size_t level, int64_t count) const;
  void add_own_chunk(Target sums, int64_t count) const;
  void normalize(Target sums, int64_t count) const;
  // With `causal`, also takes in the chunk that was loaded.
  void answer_chunk(const Rows& q, const Rows& out);

  LinearOptions options_;
  std::vector<Level> levels_;
  int64_t key_width_;
  int64_t value_width_;
  // [S z]ᵀ for each level: z is the state of one more channel of `v`, which is always 1.
  std::vector<Buffer> states_;
  Buffer queries_;  // transposed, like the next three
  Buffer query_features_;
  Buffer sums_;
  Buffer level_sums_;
  Buffer keys_;
  Buffer key_features_;
  Buffer values_;
  Buffer weights_;
  // Each of a chunk's four products fetches one of the tensors that follow.
  struct {
    Upcoming q;
    Upcoming k;
    Upcoming v;
    Upcoming out;
  } next_;
};

}  // namespace attncheck::simd
