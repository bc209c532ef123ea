// Where a chunk of the gated delta rule lies in each array.
#pragma once

#include "optimized/cuda/kernels/multiply.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

using FloatTile = Tile<DType::f32>;

// One chunk of one key head. `head` counts through the batch. The reader after the last query head
// is the key head itself.
struct DeltaChunk {
  const GatedDelta& p;
  int64_t head;
  int64_t index;

  ATTNCHECK_DEVICE int64_t record() const { return head * p.chunks + index; }
  ATTNCHECK_DEVICE int tokens() const { return clip(p.length - index * p.chunk, p.chunk); }
  ATTNCHECK_DEVICE int64_t first_token() const { return head * p.length + index * p.chunk; }

  // Of q or out.
  ATTNCHECK_DEVICE int64_t first_row(int64_t reader) const {
    return (head * p.group + reader) * p.length + index * p.chunk;
  }

  // Of k, v or the updates.
  ATTNCHECK_DEVICE Window window(const Array& x, int64_t width, int64_t column) const {
    return {x, first_token() * width + column, width, tokens(), clip(width - column, kTile)};
  }

  // Of q or out.
  ATTNCHECK_DEVICE Window of_reader(const Array& x, int64_t reader, int64_t width,
                                    int64_t column) const {
    return {x, first_row(reader) * width + column, width, tokens(), clip(width - column, kTile)};
  }

  ATTNCHECK_DEVICE Window rows_of_reader(int64_t reader, int64_t channel) const {
    return reader < p.group ? of_reader(p.q, reader, p.depth, channel)
                            : window(p.k, p.depth, channel);
  }

  ATTNCHECK_DEVICE Window weights(int64_t reader) const {
    const int64_t row = (head * p.readers + reader) * p.length + index * p.chunk;
    return {p.weights, row * p.chunk, p.chunk, tokens(), tokens()};
  }

  ATTNCHECK_DEVICE float& factor(const Array& factors, int token, int64_t channel) const {
    return *address<float>(factors,
                           (first_token() + token) * p.gates + (p.gates > 1 ? channel : 0));
  }

  // Under one gate for all channels, fills a tile with each token's weights for the keys up to it,
  // from their plain products. Thread j writes column j last, and a barrier must follow.
  ATTNCHECK_DEVICE void decay_products(const FloatTile& tile, TileSums& products) const {
    const int count = tokens();
    put<DType::f32>(tile, products, count, count);
    sync_block();
    const int key = thread_index();
    float decay = 1;
    for (int token = 0; token < count && key < count; ++token) {
      decay *= token > key ? factor(p.decays, token, 0) : 1;
      float& weight = *tile.at(token, key);
      weight = token < key ? 0 : weight * decay;
    }
  }
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
