// Which keys a block of queries sees, a tile at a time.
#pragma once

#include <array>

#include "optimized/simd/attention.h"

namespace attncheck::simd {

using LaneValues = std::array<float, kQueryTile>;

class KeySight {
 public:
  enum class Cover { none, some, all };

  KeySight(const Attention& attention, const QueryBlock& block);

  // No key outside these is visible.
  int64_t begin() const { return begin_; }
  int64_t end() const { return end_; }

  // Sets the positions and the bias of `edit` for a tile. They stay valid until the next call.
  Cover look_at(int64_t first_key, int64_t keys, ScoreEdit& edit);

 private:
  // Puts the mask and the bias together, and returns the number of pairs that they hide.
  int64_t load_bias(int64_t first_key, int64_t keys);

  const Attention& attention_;
  QueryBlock block_;
  int64_t position_;  // of the first query
  int64_t left_;
  int64_t right_;
  int64_t begin_;
  int64_t end_;
  LaneValues offsets_ = {};
  LaneValues slopes_ = {};
  Buffer bias_by_query_;
  Buffer bias_by_key_;
};

}  // namespace attncheck::simd
