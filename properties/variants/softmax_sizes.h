// The sizes of a softmax case.
#pragma once

#include "properties/variants/suite.h"

namespace attncheck::suites {

struct SoftmaxSizes {
  int64_t b;
  int64_t hq;
  int64_t hkv;
  int64_t d;
  int64_t dv;
  int64_t lq = 0;
  int64_t lk = 0;
};

// How long the two sides may be, each by itself and multiplied.
struct SoftmaxRoom {
  double pairs;
  double queries;
  double keys;
};

// The batch and the heads are those of the originals, which the tensors are made with.
SoftmaxSizes draw_softmax_sizes(Draft& draft, bool packed);

Extras softmax_real_shapes();
Extras softmax_real_shapes_with_gradients();
// Rows that are longer than a window which --param or --model fixes.
Extras softmax_shapes_within(const Limits& limits);

// A window that is longer than the case.
Names idle_windows(const Problem& problem);

}  // namespace attncheck::suites
