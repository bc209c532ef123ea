// Matrix products: the projections, and the scores and contractions along a lattice's lines.
#pragma once

#include "optimized/cuda/kernels/launch.h"
#include "optimized/cuda/kernels/multiply.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// One matrix of the outer × inner grid.
struct ProductItem {
  const Product& p;
  int64_t inner;
  int64_t outer;

  ATTNCHECK_DEVICE ProductItem(const Product& product, int64_t index)
      : p(product), inner(index % p.inner), outer(index / p.inner) {}

  ATTNCHECK_DEVICE int64_t a_row(int64_t row) const {
    return offset_of(p.a, outer / p.a_repeat, inner, row);
  }
  ATTNCHECK_DEVICE int64_t b_row(int64_t row) const { return offset_of(p.b, outer, inner, row); }
  ATTNCHECK_DEVICE bool has(int64_t term) const {
    return is_present(p.presence, outer, inner, term);
  }

  ATTNCHECK_DEVICE void finish(int64_t row, int64_t column, int count, Octet sums) const {
    if (exists(p.divisors)) {
      const float divisor = *address<float>(p.divisors, (outer * p.inner + inner) * p.rows + row);
      update(sums, [&](int, float sum) { return sum / divisor; });
    }
    add_from(sums, p.bias, column, count);
    add_from(sums, p.residual.array, offset_of(p.residual, outer, inner, row) + column, count);
    store_octet(p.out.array, offset_of(p.out, outer, inner, row) + column, count, sums);
  }
};

template <DType kType, Sum kSum>
struct TiledProduct {
  static constexpr int kResidentBlocks = kType == DType::f32 ? 3 : 4;
  static constexpr int kSharedBytes = 2 * Tile<kType>::kBytes + kTile;
  static_assert(kSharedBytes >= Tile<DType::f32>::kBytes, "emit() needs an f32 tile");

  static int64_t blocks(const Product& p) {
    return p.outer * p.inner * ceil_div(p.rows, kTile) * ceil_div(p.columns, kTile);
  }

  // Absent terms become 0 on both sides, since either may hold NaN.
  ATTNCHECK_DEVICE static void stage_present(const ProductItem& item, int64_t first_term,
                                             const Window& a, const Window& b) {
    const Shared<bool, kTile> present(2 * Tile<kType>::kBytes);
    if (thread_index() < a.columns) {
      *present.at(thread_index()) = item.has(first_term + thread_index());
    }
    sync_block();
    stage_in_turn<kType>(Tile<kType>(0), a,
                         [&](int, int column, float x) { return *present.at(column) ? x : 0; });
    stage_in_turn<kType>(Tile<kType>(Tile<kType>::kBytes), b, [&](int row, int column, float x) {
      return *present.at(kSum == Sum::over_rows ? row : column) ? x : 0;
    });
  }

  ATTNCHECK_DEVICE static void run(const Product& p, int64_t block) {
    const int64_t column = peel(block, ceil_div(p.columns, kTile)) * kTile;
    const int64_t row = peel(block, ceil_div(p.rows, kTile)) * kTile;
    const ProductItem item(p, block);
    const int rows = clip(p.rows - row, kTile);
    const int columns = clip(p.columns - column, kTile);
    const int64_t a_row = item.a_row(row);
    const Tile<kType> left(0);
    const Tile<kType> right(Tile<kType>::kBytes);

    TileSums sums;
    for (int64_t term = 0; term < p.depth; term += kTile) {
      const int depth = clip(p.depth - term, kTile);
      const Window a{p.a.array, a_row + term, p.a.row, rows, depth};
      const Window b = kSum == Sum::over_columns
                           ? Window{p.b.array, item.b_row(column) + term, p.b.row, columns, depth}
                           : Window{p.b.array, item.b_row(term) + column, p.b.row, depth, columns};
      if (term > 0) {
        sync_block();
      }
      if (exists(p.presence.valid)) {
        stage_present(item, term, a, b);
      } else {
        stage_async<kType>(left, a);
        stage_async<kType>(right, b);
        wait_for_copies();
      }
      sync_block();
      multiply<kType, kSum>(sums, left, right, {rows, columns, depth});
    }
    emit(sums, rows, columns, [&](int r, int c, int count, const Octet& octet) {
      item.finish(row + r, column + c, count, octet);
    });
  }
};

template <DType kType>
void launch_tiled_product(Queue& queue, const Product& p) {
  if (p.b_sum == Sum::over_columns) {
    launch<TiledProduct<kType, Sum::over_columns>>(queue, p);
  } else {
    launch<TiledProduct<kType, Sum::over_rows>>(queue, p);
  }
}

// For sums so short or results so narrow that a tile would be mostly padding.
struct ThinProduct {
  static int64_t threads(const Product& p) {
    return p.outer * p.inner * p.rows * ceil_div(p.columns, kOctet);
  }

  ATTNCHECK_DEVICE static void run(const Product& p, int64_t index) {
    const int64_t column = peel(index, ceil_div(p.columns, kOctet)) * kOctet;
    const int64_t row = peel(index, p.rows);
    const ProductItem item(p, index);
    const int count = clip(p.columns - column, kOctet);
    const int64_t a_row = item.a_row(row);

    Octet sums{};
    for (int64_t term = 0; term < p.depth; ++term) {
      if (!item.has(term)) {
        continue;
      }
      Octet b{};
      if (p.b_sum == Sum::over_rows) {
        b = load_octet(p.b.array, item.b_row(term) + column, count);
      } else {
        update(b, [&](int i, float) {
          return i < count ? load(p.b.array, item.b_row(column + i) + term) : 0;
        });
      }
      const float a = load(p.a.array, a_row + term);
      update(sums, [&](int i, float sum) { return sum + a * b.at[i]; });
    }
    item.finish(row, column, count, sums);
  }
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
