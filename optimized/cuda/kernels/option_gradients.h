// The parts of attention's backward pass whose threads never meet: a sum for each row, and the
// gradients of the bias, the slopes and the sinks.
#pragma once

#include "optimized/cuda/kernels/attention_backward.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

ATTNCHECK_DEVICE float dot(const Array& a, int64_t in_a, const Array& b, int64_t in_b,
                           int64_t count) {
  float sum = 0;
  ATTNCHECK_KEEP_LOOP
  for (int64_t first = 0; first < count; first += kOctet) {
    const Octet left = load_octet(a, in_a + first, clip(count - first, kOctet));
    const Octet right = load_octet(b, in_b + first, clip(count - first, kOctet));
    ATTNCHECK_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      sum += left.at[i] * right.at[i];
    }
  }
  return sum;
}

// The gradient of one score. `block` holds the one row.
ATTNCHECK_DEVICE float grad_score(const AttentionGradients& g, const AttentionBlock& block,
                                  const QueryRow& row, int64_t key) {
  const Attention& a = g.forward;
  if (!sees(a, row, key)) {
    return 0;
  }
  const int64_t k_row = offset_of(a.k, block.batch, block.kv_head, key);
  const int64_t v_row = offset_of(a.v, block.batch, block.kv_head, key);
  float score = a.scale * dot(a.q.array, row.q, a.k.array, k_row, a.depth);
  score = a.softcap > 0 ? a.softcap * tanhf(score / a.softcap) : score;
  if (exists(a.slopes)) {
    score -= load(a.slopes, row.head) * fabsf(static_cast<float>(row.position - key));
  }
  if (exists(a.bias.array)) {
    score += load(a.bias.array, row.bias + key * a.bias.key);
  }
  const float grad_weight = dot(g.grad_out, row.out, a.v.array, v_row, a.value_depth);
  const RowFigures figures = figures_of(g, row.index);
  return weight_of(score, figures.lse) * (grad_weight - figures.mean);
}

struct RowSums {
  static int64_t threads(const AttentionGradients& g) { return g.forward.lse.size; }

  ATTNCHECK_DEVICE static void run(const AttentionGradients& g, int64_t row) {
    const Attention& a = g.forward;
    const int64_t start = row * a.value_depth;
    figures_of(g, row) = {load(a.lse, row) / a.lse_unit,
                          dot(g.grad_out, start, a.out.array, start, a.value_depth)};
  }
};

// The kernel on tensor cores finds these on its way.
struct SlopeTerms {
  static int64_t threads(const AttentionGradients& g) {
    return exists(g.forward.slopes) ? AttentionBlock::count(g.forward, 1) : 0;
  }

  ATTNCHECK_DEVICE static void run(const AttentionGradients& g, int64_t index) {
    const AttentionBlock block(g.forward, index, 1);
    const QueryRow row = block.describe(g.forward, 0);
    float sum = 0;
    for (int64_t key = row.keys.first; key < row.keys.end; ++key) {
      sum -= grad_score(g, block, row, key) * fabsf(static_cast<float>(row.position - key));
    }
    store(g.slope_terms, row.index, sum);
  }
};

struct HeadGradients {
  static int64_t threads(const AttentionGradients& g) {
    return greater(g.grad_sinks.size, g.grad_slopes.size);
  }

  ATTNCHECK_DEVICE static void run(const AttentionGradients& g, int64_t head) {
    const Attention& a = g.forward;
    const float sink = exists(a.sinks) ? load(a.sinks, head) : -INFINITY;
    float of_sink = 0;
    float of_slope = 0;
    for (int64_t i = 0; i < a.batch * a.queries; ++i) {
      const int64_t row = (i / a.queries * a.kv_heads * a.group + head) * a.queries + i % a.queries;
      const RowFigures figures = figures_of(g, row);
      of_sink -= sink == -INFINITY ? 0 : weight_of(sink, figures.lse) * figures.mean;
      of_slope += exists(a.slopes) ? load(g.slope_terms, row) : 0;
    }
    if (exists(a.sinks)) {
      store(g.grad_sinks, head, of_sink);
    }
    if (exists(a.slopes)) {
      store(g.grad_slopes, head, of_slope);
    }
  }
};

// A thread sums one element over all the scores that it is broadcast to.
struct BiasGradients {
  static int64_t threads(const AttentionGradients& g) { return g.grad_bias.size; }

  ATTNCHECK_DEVICE static void run(const AttentionGradients& g, int64_t element) {
    const Attention& a = g.forward;
    int64_t rest = element;
    const auto reach = [&](int64_t stride, int64_t size) {
      const int64_t own = stride == 0 ? 0 : peel(rest, size);
      return KeyRange{own, stride == 0 ? size : own + 1};
    };
    const KeyRange keys = reach(a.bias.key, a.keys);
    const KeyRange queries = reach(a.bias.query, a.queries);
    const KeyRange heads = reach(a.bias.head, a.kv_heads * a.group);
    const KeyRange items = reach(a.bias.batch, a.batch);
    const int64_t rows = a.queries * a.group;
    float sum = 0;
    for (int64_t b = items.first; b < items.end; ++b) {
      for (int64_t h = heads.first; h < heads.end; ++h) {
        for (int64_t query = queries.first; query < queries.end; ++query) {
          // Blocks count a key head's rows from the last.
          const int64_t last_of_head = (b * a.kv_heads + h / a.group + 1) * rows - 1;
          const AttentionBlock block(a, last_of_head - (query * a.group + h % a.group), 1);
          const QueryRow row = block.describe(a, 0);
          for (int64_t key = keys.first; key < keys.end; ++key) {
            sum += grad_score(g, block, row, key);
          }
        }
      }
    }
    store(g.grad_bias, element, sum);
  }
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
