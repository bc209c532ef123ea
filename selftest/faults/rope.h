#pragma once

#include "selftest/faults/matrix.h"

namespace attncheck::faults {

struct RopeOptions {
  double base;
  int64_t rotary_dim;
  bool interleaved = false;
};

void rotate(std::span<float> token, int64_t position, const RopeOptions& options,
            const Quirks& quirks);

}  // namespace attncheck::faults
