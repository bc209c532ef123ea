#pragma once

#include <utility>

#include "selftest/faults/matrix.h"

namespace attncheck::faults {

struct RopeOptions {
  double base;
  int64_t rotary_dim;
  bool interleaved = false;
};

struct Turn {
  float cosine;
  float sine;
};

std::pair<int64_t, int64_t> channels_of(int64_t pair, const RopeOptions& options,
                                        const Quirks& quirks);
Turn turn_at(int64_t position, double frequency, const Quirks& quirks);
void turn_pair(float& first, float& second, Turn of_first, Turn of_second, const Quirks& quirks);

// By the plain frequencies of `options`, as the layers do.
void rotate(std::span<float> token, int64_t position, const RopeOptions& options,
            const Quirks& quirks);

}  // namespace attncheck::faults
