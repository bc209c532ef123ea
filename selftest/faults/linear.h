// Linear attention for one head, a chunk of tokens at a time.
#pragma once

#include "core/params.h"
#include "selftest/faults/matrix.h"

namespace attncheck::faults {

struct LinearOptions {
  enum class Normalize { guard, epsilon, none };

  bool elu1 = true;
  float offset = 0;
  float scale = 1;
  bool causal = true;
  Normalize normalize = Normalize::guard;
  float epsilon = 1e-6F;
};

struct LinearState {
  Matrix s;  // [D,Dv]
  Matrix z;  // [D,1]
};

// The states of every head of a problem, zero where it gives none.
class LinearStates {
 public:
  LinearStates(const Tensor* s, const Tensor* z, int64_t heads, int64_t channels,
               int64_t value_channels);

  LinearState get(int64_t head) const;
  void set(int64_t head, const LinearState& state);
  void write(const TensorMap& outputs, const Quirks& quirks) const;

 private:
  int64_t channels_;
  LinearState all_;
};

LinearOptions linear_options(const Params& params, const Quirks& quirks);
float elu1(float x, const Quirks& quirks);
Matrix linear_features(const Matrix& x, float offset, float scale, bool use_elu1,
                       const Quirks& quirks);
float linear_normalized(float num, float den, const LinearOptions& options, const Quirks& quirks);

// Takes `state` from before the first token to after the last.
Matrix attend_linear(const Matrix& q, const Matrix& k, const Matrix& v, LinearState& state,
                     const LinearOptions& options, const Quirks& quirks);

}  // namespace attncheck::faults
