// The steps between the four scans of linear attention's backward pass. See backward.cpp.
#pragma once

#include "optimized/cuda/kernels/linear.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// The row that holds a token where time runs backward.
ATTNCHECK_DEVICE int64_t mirrored(const LinearGradients& g, int64_t token) {
  const int64_t t = token % g.forward.keys;
  return token - t + g.forward.keys - 1 - t;
}

ATTNCHECK_DEVICE void store_both(const LinearGradients& g, const BothWays& to, int64_t token,
                                 int64_t width, int64_t column, float value) {
  store(to.forward, token * width + column, value);
  store(to.backward, mirrored(g, token) * width + column, value);
}

ATTNCHECK_DEVICE float feature_at(const Linear& p, const Strided& x, int64_t index) {
  const float shifted = load(x.array, index) + p.features.offset + p.features.offset_rest;
  return p.features.elu1 ? elu1(shifted) : shifted;
}

// A thread for each channel of each token, and then for each element of the states.
struct TokensThenStates {
  static int64_t threads(const LinearGradients& g) {
    const Linear& p = g.forward;
    return p.batch * p.heads *
           (p.keys * (p.depth + p.value_depth + 1) + p.depth * (p.value_depth + 1));
  }

  template <class Steps>
  ATTNCHECK_DEVICE static void route(const LinearGradients& g, int64_t index) {
    const Linear& p = g.forward;
    const int64_t tokens = p.batch * p.heads * p.keys;
    const int64_t width = p.value_depth + 1;
    if (index < tokens * p.depth) {
      Steps::feature(g, index / p.depth, index % p.depth);
    } else if (index -= tokens * p.depth; index < tokens * width) {
      Steps::value(g, index / width, index % width);
    } else {
      index -= tokens * width;
      Steps::state(g, index / width, index % width);
    }
  }
};

struct LinearOperands : TokensThenStates {
  ATTNCHECK_DEVICE static void run(const LinearGradients& g, int64_t index) {
    route<LinearOperands>(g, index);
  }

  ATTNCHECK_DEVICE static void feature(const LinearGradients& g, int64_t token, int64_t channel) {
    const Linear& p = g.forward;
    const int64_t at = token * p.depth + channel;
    store_both(g, g.a, token, p.depth, channel, p.scale * feature_at(p, p.q, at));
    store_both(g, g.b, token, p.depth, channel, feature_at(p, p.k, at));
  }

  ATTNCHECK_DEVICE static void value(const LinearGradients& g, int64_t token, int64_t channel) {
    const int64_t width = g.forward.value_depth;
    const float v = channel < width ? load(g.forward.v.array, token * width + channel) : 1;
    store_both(g, g.w, token, width + 1, channel, v);
  }

  ATTNCHECK_DEVICE static void state(const LinearGradients& g, int64_t row, int64_t channel) {
    const Linear& p = g.forward;
    const int64_t width = p.value_depth;
    const Array& given = channel < width ? p.state_s.array : p.state_z.array;
    const float s = exists(given) ? load(given, channel < width ? row * width + channel : row) : 0;
    store(g.state, row * (width + 1) + channel, s);
    store(g.state_transposed, (row / p.depth * (width + 1) + channel) * p.depth + row % p.depth, s);
  }
};

// From a token's numerators and denominator to their gradients.
struct DivisionGradients {
  static int64_t threads(const LinearGradients& g) {
    return g.forward.batch * g.forward.heads * g.forward.keys;
  }

  ATTNCHECK_DEVICE static void run(const LinearGradients& g, int64_t token) {
    const Linear& p = g.forward;
    const int64_t width = p.value_depth;
    const float den = load(g.sums, token * (width + 1) + width);
    const float factor = is_guarded(p, den) ? 0 : 1 / divisor_of(p, den);
    float along = 0;
    for (int64_t channel = 0; channel < width; ++channel) {
      const float gradient = factor * load(g.grad_out, token * width + channel);
      along += gradient * load(g.sums, token * (width + 1) + channel);
      store_both(g, g.grad_sums, token, width + 1, channel, gradient);
    }
    store_both(g, g.grad_sums, token, width + 1, width,
               p.normalize == Normalize::none ? 0 : -factor * along);
  }
};

struct LinearInputGradients : TokensThenStates {
  ATTNCHECK_DEVICE static void run(const LinearGradients& g, int64_t index) {
    route<LinearInputGradients>(g, index);
  }

  ATTNCHECK_DEVICE static void feature(const LinearGradients& g, int64_t token, int64_t channel) {
    const Linear& p = g.forward;
    const int64_t at = token * p.depth + channel;
    // elu1's slope is its value up to 1, and stays there.
    const auto slope = [&](const Strided& x) {
      return p.features.elu1 ? lesser(feature_at(p, x, at), 1.0F) : 1;
    };
    store(g.grad_q, at, load(g.grad_a, at) * p.scale * slope(p.q));
    store(g.grad_k, at, load(g.grad_b, mirrored(g, token) * p.depth + channel) * slope(p.k));
  }

  ATTNCHECK_DEVICE static void value(const LinearGradients& g, int64_t token, int64_t channel) {
    const int64_t width = g.forward.value_depth;
    if (channel < width) {
      store(g.grad_v, token * width + channel,
            load(g.grad_w, mirrored(g, token) * (width + 1) + channel));
    }
  }

  ATTNCHECK_DEVICE static void state(const LinearGradients& g, int64_t row, int64_t channel) {
    const int64_t width = g.forward.value_depth;
    const Array& to = channel < width ? g.grad_state_s : g.grad_state_z;
    if (exists(to)) {
      store(to, channel < width ? row * width + channel : row,
            load(g.grad_state, row * (width + 1) + channel));
    }
  }
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
