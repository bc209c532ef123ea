// Kernels whose threads never meet. Each has threads(arguments) and run(arguments, index).
#pragma once

#include "optimized/cuda/kernels/memory.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// A thread turns one pair of channels in every head. The angle is formed in f64, since f32 loses
// 5e-3 of a radian by position 131,072.
struct RopePairs {
  static int64_t threads(const Rope& p) { return p.batch * p.length * (p.depth - p.rotary / 2); }

  ATTNCHECK_DEVICE static void run(const Rope& p, int64_t index) {
    const int64_t pairs = p.rotary / 2;
    const int64_t pair = peel(index, p.depth - pairs);
    const int64_t token = index % p.length;
    const int64_t batch = index / p.length;
    const int64_t from = offset_of(p.x, batch, 0, token);
    const int64_t to = offset_of(p.out, batch, 0, token);
    if (pair >= pairs) {
      for (int64_t head = 0; head < p.heads; ++head) {
        store(p.out.array, to + head * p.out.inner + pairs + pair,
              load(p.x.array, from + head * p.x.inner + pairs + pair));
      }
      return;
    }
    const int64_t position = exists(p.positions) ? *address<int64_t>(p.positions, index) : token;
    const double angle = (static_cast<double>(position) + static_cast<double>(p.position_offset)) *
                         pow(p.base, -static_cast<double>(pair) / static_cast<double>(pairs));
    const auto cosine = static_cast<float>(cos(angle));
    const auto sine = static_cast<float>(sin(angle));
    const int64_t first = p.interleaved ? 2 * pair : pair;
    const int64_t second = first + (p.interleaved ? 1 : pairs);
    for (int64_t head = 0; head < p.heads; ++head) {
      const float a = load(p.x.array, from + head * p.x.inner + first);
      const float b = load(p.x.array, from + head * p.x.inner + second);
      store(p.out.array, to + head * p.out.inner + first, a * cosine - b * sine);
      store(p.out.array, to + head * p.out.inner + second, b * cosine + a * sine);
    }
  }
};

struct CopyOctets {
  static int64_t threads(const Copy& p) {
    return p.outer * p.inner * p.rows * ceil_div(p.columns, kOctet);
  }

  ATTNCHECK_DEVICE static void run(const Copy& p, int64_t index) {
    const int64_t column = peel(index, ceil_div(p.columns, kOctet)) * kOctet;
    const int64_t row = peel(index, p.rows);
    const int64_t inner = peel(index, p.inner);
    const int count = clip(p.columns - column, kOctet);
    Octet octet{};
    if (!exists(p.valid) || load_flag(p.valid, row)) {
      octet = load_octet(p.from.array, offset_of(p.from, index, inner, row) + column, count);
      add_from(octet, p.addend.array, offset_of(p.addend, index, inner, row) + column, count);
    }
    store_octet(p.to.array, offset_of(p.to, index, inner, row) + column, count, octet);
  }
};

// The exponent is never positive, so the small side does not drop to 0 by an overflow.
ATTNCHECK_DEVICE float sigmoid(float x) {
  const float small = expf(-fabsf(x));
  return (x < 0 ? small : 1) / (1 + small);
}

struct SiluOctets {
  static int64_t threads(const SiluProduct& p) { return ceil_div(p.count, kOctet); }

  ATTNCHECK_DEVICE static void run(const SiluProduct& p, int64_t index) {
    const int64_t first = index * kOctet;
    const int count = clip(p.count - first, kOctet);
    const Octet up = load_octet(p.up, first, count);
    Octet octet = load_octet(p.gate, first, count);
    update(octet, [&](int i, float gate) { return gate * sigmoid(gate) * up.at[i]; });
    store_octet(p.out, first, count, octet);
  }
};

struct BlendElements {
  static int64_t threads(const Blend& p) { return p.count; }

  ATTNCHECK_DEVICE static void run(const Blend& p, int64_t index) {
    const float logit = load(p.logits, index / p.run);
    store(p.out, index,
          sigmoid(logit) * load(p.first, index) + sigmoid(-logit) * load(p.second, index));
  }
};

struct MixOctets {
  static int64_t threads(const MixLevels& p) { return ceil_div(p.count, kOctet); }

  ATTNCHECK_DEVICE static void run(const MixLevels& p, int64_t index) {
    const int64_t first = index * kOctet;
    const int count = clip(p.count - first, kOctet);
    float top = -INFINITY;
    for (int64_t level = 0; level < p.levels; ++level) {
      top = fmaxf(top, load(p.logits, level));
    }
    float total = 0;
    Octet sums{};
    ATTNCHECK_KEEP_LOOP
    for (int64_t level = 0; level < p.levels; ++level) {
      const float weight = expf(load(p.logits, level) - top);
      const Octet part = load_octet(p.parts, level * p.count + first, count);
      update(sums, [&](int i, float sum) { return sum + weight * part.at[i]; });
      total += weight;
    }
    update(sums, [&](int, float sum) { return sum / total; });
    store_octet(p.out, first, count, sums);
  }
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
