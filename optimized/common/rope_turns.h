// The cosines and sines of a `rope` case, in whichever way it states them.
#pragma once

#include <vector>

#include "core/problem.h"
#include "optimized/common/options.h"

namespace attncheck {

class RopeTurns {
 public:
  explicit RopeTurns(const Problem& problem);

  // Fills an entry for each rotated channel of one token. The sines of the pairs' first channels
  // are negated, so that out = x·cosine + (the other channel of its pair)·sine.
  void fill(int64_t b, int64_t token, double* cosines, double* sines) const;

 private:
  double position(int64_t axis, int64_t b, int64_t token) const;
  void read_tables(int64_t b, int64_t token, double* cosines, double* sines) const;

  const Problem& problem_;
  RopeOptions options_;
  double gain_;
  int64_t batch_;
  int64_t length_;
  std::vector<double> positions_;
  std::vector<double> frequencies_;  // empty where it has tables
  std::vector<int64_t> axes_;
};

// Turns one token's channels in place, by a row that RopeTurns has filled.
template <class T>
void apply_turns(const RopeOptions& options, const double* cosines, const double* sines, T* x) {
  for (int64_t pair = 0; pair < options.rotary_dim / 2; ++pair) {
    const auto [first, second] = options.channels_of(pair);
    const T a = x[first];
    const T b = x[second];
    x[first] = a * static_cast<T>(cosines[first]) + b * static_cast<T>(sines[first]);
    x[second] = b * static_cast<T>(cosines[second]) + a * static_cast<T>(sines[second]);
  }
}

}  // namespace attncheck
