// Attention's gradients in f32 arithmetic, with the weights recomputed from `lse`. One kernel owns
// rows of grad.q and another owns keys, so nothing is added atomically and every run gives the same
// bits.
#pragma once

#include "optimized/cuda/kernels/attention_rows.h"
#include "optimized/cuda/kernels/multiply.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// Rounding can put a score a little above `lse`. A NaN stays.
ATTNCHECK_DEVICE float weight_of(float score, float lse) {
  return expf(score > lse ? 0 : score - lse);
}

// What both kernels do with 64 rows and 64 keys.
class BackwardTile {
 public:
  static constexpr DType kType = DType::f32;
  using Rows = Shared<QueryRow, kTile>;
  static constexpr int kSharedBytes = 2 * Tile<kType>::kBytes + Rows::kBytes;

  ATTNCHECK_DEVICE BackwardTile(const AttentionGradients& g, const AttentionBlock& block)
      : g_(g), a_(g.forward), block_(block) {
    sync_block();
    if (thread_index() < kTile) {
      *rows.at(thread_index()) = block.describe(a_, thread_index());
    }
    sync_block();
  }

  // Leaves in `left` the weights, or the gradients of q·k. A barrier must follow.
  ATTNCHECK_DEVICE void weigh(int64_t key, int keys, bool weights_only) const {
    TileSums scores;
    TileSums factors;
    products(scores, a_.q.array, &QueryRow::q, a_.k, a_.depth, key, keys);
    if (!weights_only) {
      products(factors, g_.grad_out, &QueryRow::out, a_.v, a_.value_depth, key, keys);
    }
    ATTNCHECK_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (tile_row(half) < block_.rows) {
        weigh_row(scores, factors, half, key, weights_only);
      } else {
        scores.each(half, [](int, float& score) { score = 0; });
      }
    }
    sync_block();
    put<kType>(left, scores, block_.rows, keys);
  }

  // Columns of the rows' q or grad_out.
  template <class Change>
  ATTNCHECK_DEVICE void gather(const Tile<kType>& tile, const Array& array,
                               int64_t QueryRow::*start, int64_t first, int columns,
                               Change change) const {
    fill<kType>(tile, block_.rows, columns, [&](int row, int column, int count) {
      Octet octet = load_octet(array, rows.at(row)->*start + first + column, count);
      update(octet, [&](int, float x) { return change(x); });
      return octet;
    });
  }

  const Tile<kType> left{0};
  const Tile<kType> right{Tile<kType>::kBytes};
  const Rows rows{2 * Tile<kType>::kBytes};

 private:
  ATTNCHECK_DEVICE void products(TileSums& sums, const Array& by_row, int64_t QueryRow::*start,
                                 const Strided& by_key, int64_t width, int64_t key,
                                 int keys) const {
    const int64_t key_row = offset_of(by_key, block_.batch, block_.kv_head, key);
    for (int64_t term = 0; term < width; term += kTile) {
      const int depth = clip(width - term, kTile);
      sync_block();
      gather(left, by_row, start, term, depth, [](float x) { return x; });
      stage<kType>(right, {by_key.array, key_row + term, by_key.row, keys, depth},
                   [](int, int, float x) { return x; });
      sync_block();
      multiply<kType, Sum::over_columns>(sums, left, right, {block_.rows, keys, depth});
    }
  }

  template <class Visit>
  ATTNCHECK_DEVICE static void each_of_both(TileSums& first, TileSums& second, int half,
                                            Visit visit) {
    ATTNCHECK_UNROLL
    for (int i = 0; i < 2 * TileSums::kGroups; ++i) {
      visit(first.group[i / 2][2 * half + i % 2], second.group[i / 2][2 * half + i % 2]);
    }
  }

  ATTNCHECK_DEVICE void weigh_row(TileSums& scores, TileSums& factors, int half, int64_t key,
                                  bool weights_only) const {
    const QueryRow& row = *rows.at(tile_row(half));
    const RowFigures figures = figures_of(g_, row.index);
    each_of_both(scores, factors, half, [&](float product, float& factor) {
      const float capped = a_.softcap > 0 ? tanhf(product * a_.scale / a_.softcap) : 0;
      factor = weights_only ? 1 : (factor - figures.mean) * (1 - capped * capped) * a_.scale;
    });
    apply_options(a_, scores, half, row, key, -INFINITY);
    each_of_both(scores, factors, half, [&](float& score, float factor) {
      score = score == -INFINITY ? 0 : weight_of(score, figures.lse) * factor;
    });
  }

  const AttentionGradients& g_;
  const Attention& a_;
  const AttentionBlock& block_;
};

// A block takes 64 rows and 64 columns of grad.q.
struct QueryGradients {
  static constexpr int kResidentBlocks = 2;
  static constexpr int kSharedBytes = BackwardTile::kSharedBytes;

  static int64_t blocks(const AttentionGradients& g) {
    return AttentionBlock::count(g.forward, kTile) * ceil_div(g.forward.depth, kTile);
  }

  ATTNCHECK_DEVICE static void run(const AttentionGradients& g, int64_t index) {
    const Attention& a = g.forward;
    const int64_t first = peel(index, ceil_div(a.depth, kTile)) * kTile;
    const int columns = clip(a.depth - first, kTile);
    const AttentionBlock block(a, index, kTile);
    const BackwardTile tile(g, block);
    TileSums sums;
    for (int64_t key = block.keys.first; key < block.keys.end; key += kTile) {
      const int keys = clip(block.keys.end - key, kTile);
      tile.weigh(key, keys, /*weights_only=*/false);
      const int64_t k_row = offset_of(a.k, block.batch, block.kv_head, key);
      stage_finite<DType::f32>(tile.right, {a.k.array, k_row + first, a.k.row, keys, columns});
      sync_block();
      multiply<DType::f32, Sum::over_rows>(sums, tile.left, tile.right,
                                           {block.rows, columns, keys});
    }
    emit(sums, block.rows, columns, [&](int row, int column, int count, const Octet& octet) {
      store_octet(g.grad_q, tile.rows.at(row)->q + first + column, count, octet);
    });
  }
};

// A block takes 64 keys, and 64 columns of either grad.k or grad.v.
struct KeyGradients {
  static constexpr int kResidentBlocks = 2;
  static constexpr int kSharedBytes = BackwardTile::kSharedBytes;

  static int64_t blocks(const AttentionGradients& g) {
    const Attention& a = g.forward;
    const int64_t strips = ceil_div(a.depth, kTile) + ceil_div(a.value_depth, kTile);
    return a.batch * a.kv_heads * ceil_div(a.keys, kTile) * strips;
  }

  ATTNCHECK_DEVICE static void run(const AttentionGradients& g, int64_t index) {
    const Attention& a = g.forward;
    const int64_t key_strips = ceil_div(a.depth, kTile);
    const int64_t strip = peel(index, key_strips + ceil_div(a.value_depth, kTile));
    const bool of_values = strip >= key_strips;
    const int64_t first = (of_values ? strip - key_strips : strip) * kTile;
    const int64_t width = of_values ? a.value_depth : a.depth;
    const int columns = clip(width - first, kTile);
    const int64_t key = peel(index, ceil_div(a.keys, kTile)) * kTile;
    const int keys = clip(a.keys - key, kTile);
    const int64_t row_blocks = ceil_div(a.queries * a.group, kTile);
    TileSums sums;
    for (int64_t row_block = 0; row_block < row_blocks; ++row_block) {
      const AttentionBlock block(a, index * row_blocks + row_block, kTile);
      if (block.keys.end <= key || block.keys.first >= key + keys) {
        continue;
      }
      const BackwardTile tile(g, block);
      tile.weigh(key, keys, of_values);
      // The query of an empty row is never read, and may hold anything.
      tile.gather(tile.right, of_values ? g.grad_out : a.q.array,
                  of_values ? &QueryRow::out : &QueryRow::q, first, columns,
                  [&](float x) { return of_values || is_finite(x) ? x : 0; });
      sync_block();
      multiply_f32<Sum::over_rows, Sum::over_rows>(sums, tile.left, tile.right,
                                                   {keys, columns, block.rows});
    }
    emit(sums, keys, columns, [&](int row, int column, int count, const Octet& octet) {
      store_octet(of_values ? g.grad_v : g.grad_k,
                  (index * a.keys + key + row) * width + first + column, count, octet);
    });
  }
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
