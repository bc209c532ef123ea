#pragma once

#include "optimized/common/options.h"
#include "optimized/simd/rows.h"

namespace attncheck::simd {

// The cosines and sines of a run of tokens, which all heads share.
class Rotation {
 public:
  // Without `positions` the tokens stand at 0..length-1.
  Rotation(const RopeOptions& options, int64_t length, const double* positions = nullptr);

  // Turns one token's channels in place.
  void apply(int64_t token, float* x) const;

 private:
  int64_t pairs_;
  bool interleaved_;
  Buffer cosines_;
  Buffer sines_;
};

}  // namespace attncheck::simd
