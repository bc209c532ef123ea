// Each variant's parameters as plain structs, and the constants that its definition fixes.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "core/params.h"

namespace attncheck {

// See docs/variants.md for where each one enters.
inline constexpr double kGuardThreshold = 1e-10;
inline constexpr double kGuardEpsilon = 1e-20;
inline constexpr double kHybridEpsilon = 1e-6;
inline constexpr double kRmsEpsilon = 1e-6;
inline constexpr double kL2NormEpsilon = 1e-6;
inline constexpr double kLayerNormEpsilon = 1e-5;
inline constexpr double kCancellationThreshold = 1e-3;
inline constexpr double kLeakySlope = 0.01;

struct SoftmaxOptions {
  double scale = 1;
  bool causal = false;
  std::optional<int64_t> window_left;
  std::optional<int64_t> window_right;
  double softcap = 0;
  bool bottom_right = true;
  bool lse_base_2 = false;
  double lse_empty = -std::numeric_limits<double>::infinity();
  bool sigmoid = false;
  double dropout_p = 0;

  static SoftmaxOptions from(const Params& params);
};

struct LinearOptions {
  enum class Normalize { guard, epsilon, none };

  bool elu1 = true;
  double offset = 0;
  double scale = 1;
  bool causal = true;
  Normalize normalize = Normalize::guard;
  double epsilon = 0;

  static LinearOptions from(const Params& params);
};

struct RopeOptions {
  double base;
  int64_t position_offset;
  int64_t rotary_dim;
  bool interleaved = false;

  static RopeOptions from(const Params& params);

  std::pair<int64_t, int64_t> channels_of(int64_t pair) const {
    return interleaved ? std::pair(2 * pair, 2 * pair + 1) : std::pair(pair, pair + rotary_dim / 2);
  }
};

struct HybridOptions {
  bool causal;
  double softcap;
  double rope_base;
  bool linear_sees_all;

  static HybridOptions from(const Params& params);
};

struct AxialOptions {
  enum class Mixer { none, fractal, hybrid };

  int64_t layers;
  std::vector<int64_t> axes;
  bool per_line;
  bool softmax_gate;
  bool qk_norm;
  bool kernel_residual;
  bool norm;
  bool residual;
  bool pool_all;
  Mixer mixer;
  Params mixer_params;

  static AxialOptions from(const Params& params);
};

}  // namespace attncheck
