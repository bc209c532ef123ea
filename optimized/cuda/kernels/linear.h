// Chunkwise linear attention. One kernel walks the sequence and records the state before each chunk
// of 64 tokens. A second does all the chunks at once: a·S for the past, plus causal attention
// inside the chunk.
#pragma once

#include "optimized/cuda/kernels/multiply.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// The two constants of the variant's `guard`.
inline constexpr float kGuardBelow = 1e-10F;
inline constexpr float kGuardAddend = 1e-20F;

ATTNCHECK_DEVICE bool is_guarded(const Linear& p, float den) {
  return p.normalize == Normalize::guard && fabsf(den) <= kGuardBelow;
}

ATTNCHECK_DEVICE float divisor_of(const Linear& p, float den) {
  if (p.normalize == Normalize::none) {
    return 1;
  }
  return p.normalize == Normalize::guard ? den + kGuardAddend : den + p.epsilon;
}

class Features {
 public:
  ATTNCHECK_DEVICE explicit Features(const FeatureMap& map)
      : elu1_(map.elu1),
        offset_(exists(map.stored_offset) ? load(map.stored_offset, 0) : map.offset),
        rest_(exists(map.stored_offset) ? 0 : map.offset_rest) {}

  ATTNCHECK_DEVICE float operator()(int /*row*/, int /*column*/, float x) const {
    const float shifted = x + offset_ + rest_;
    return elu1_ ? elu1(shifted) : shifted;
  }

 private:
  bool elu1_;
  float offset_;
  float rest_;
};

// A block owns one tile of one head's state. The terms of a state may not be rounded, so this
// stays off the tensor cores.
struct StateScan {
  static constexpr DType kType = DType::f32;
  static constexpr int kResidentBlocks = 4;
  static constexpr int kSharedBytes = 2 * Tile<kType>::kBytes;

  static int64_t blocks(const Linear& p) {
    return p.batch * p.heads * ceil_div(p.depth, kTile) * ceil_div(p.value_depth, kTile);
  }

  ATTNCHECK_DEVICE static void read_state(TileSums& state, const Window& from) {
    const Tile<kType> tile(0);
    stage_in_turn<kType>(tile, from, [](int, int, float x) { return x; });
    sync_block();
    ATTNCHECK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = tile_row(half);
      state.each(half, [&](int column, float& value) {
        value = row < from.rows && column < from.columns ? *tile.at(row, column) : 0;
      });
    }
  }

  ATTNCHECK_DEVICE static void write_state(TileSums& state, const Window& to) {
    emit(state, to.rows, to.columns, [&](int row, int column, int count, const Octet& octet) {
      store_octet(to.array, to.index(row, column), count, octet);
    });
  }

  ATTNCHECK_DEVICE static void add_chunk(const Linear& p, const Window& k, const Window& v,
                                         TileSums& state, float& z) {
    const Tile<kType> features(0);
    const Tile<kType> values(Tile<kType>::kBytes);
    sync_block();
    stage<kType>(features, k, Features(p.features));
    stage_async<kType>(values, v);
    sync_block();
    if (warp_index() * kStep >= k.columns) {
      return;
    }
    // Summing the chunk by itself first keeps small terms from vanishing against a large state.
    TileSums chunk;
    multiply_f32<Sum::over_rows, Sum::over_rows>(chunk, features, values,
                                                 {k.columns, v.columns, k.rows});
    ATTNCHECK_UNROLL
    for (int i = 0; i < TileSums::kCount; ++i) {
      state.at(i) += chunk.at(i);
    }
    if (thread_index() < k.columns) {
      float sum = 0;
      for (int token = 0; token < k.rows; ++token) {
        sum += *features.at(token, thread_index());
      }
      z += sum;
    }
  }

  ATTNCHECK_DEVICE static void run(const Linear& p, int64_t block) {
    const int64_t column = peel(block, ceil_div(p.value_depth, kTile)) * kTile;
    const int64_t row = peel(block, ceil_div(p.depth, kTile)) * kTile;
    const int64_t head = block % p.heads;
    const int64_t batch = block / p.heads;
    const int rows = clip(p.depth - row, kTile);
    const int columns = clip(p.value_depth - column, kTile);
    const auto part_of = [&](const Strided& s) {
      return Window{s.array, offset_of(s, batch, head, row) + column, s.row, rows, columns};
    };
    const bool owns_z = column == 0 && thread_index() < rows;
    const int64_t z_place = row + thread_index();

    TileSums state;
    float z = 0;
    if (exists(p.state_s.array)) {
      read_state(state, part_of(p.state_s));
    }
    if (owns_z && exists(p.state_z.array)) {
      z = load(p.state_z.array, offset_of(p.state_z, batch, head, 0) + z_place);
    }
    int64_t record = block * ceil_div(p.keys, kTile) * p.depth;
    for (int64_t token = 0; token < p.keys; token += kTile, record += p.depth) {
      if (p.causal) {
        write_state(state, {p.chunk_s, (record + row) * p.value_depth + column, p.value_depth, rows,
                            columns});
      }
      if (p.causal && owns_z) {
        *address<float>(p.chunk_z, record + z_place) = z;
      }
      const int tokens = clip(p.keys - token, kTile);
      add_chunk(p, {p.k.array, offset_of(p.k, batch, head, token) + row, p.k.row, tokens, rows},
                {p.v.array, offset_of(p.v, batch, head, token) + column, p.v.row, tokens, columns},
                state, z);
    }
    write_state(state, part_of(p.final_s));
    if (owns_z) {
      *address<float>(p.final_z.array, offset_of(p.final_z, batch, head, 0) + z_place) = z;
    }
  }
};

// A block takes one chunk of queries and 64 columns of the output.
template <DType kType>
class ChunkOutputs {
 public:
  static constexpr int kResidentBlocks = kType == DType::f32 ? 2 : 3;
  static constexpr int kSharedBytes = 3 * Tile<kType>::kBytes;

  static int64_t blocks(const Linear& p) {
    return p.batch * p.heads * ceil_div(p.queries, kTile) * ceil_div(p.value_depth, kTile);
  }

  ATTNCHECK_DEVICE static void run(const Linear& p, int64_t block) {
    ChunkOutputs self(p, block);
    self.add_past();
    if (p.causal) {
      self.add_own_chunk();
    }
    self.finish();
  }

 private:
  ATTNCHECK_DEVICE ChunkOutputs(const Linear& p, int64_t block) : p_(p) {
    column_ = peel(block, ceil_div(p.value_depth, kTile)) * kTile;
    record_ = block * p.depth;
    token_ = peel(block, ceil_div(p.queries, kTile)) * kTile;
    head_ = peel(block, p.heads);
    batch_ = block;
    tokens_ = clip(p.queries - token_, kTile);
    columns_ = clip(p.value_depth - column_, kTile);
  }

  ATTNCHECK_DEVICE Window chunk_of(const Strided& x, int64_t column, int columns) const {
    return {x.array, offset_of(x, batch_, head_, token_) + column, x.row, tokens_, columns};
  }

  // Also forms the scores inside the chunk, while the queries' features are at hand.
  ATTNCHECK_DEVICE void add_past() {
    const Features features(p_.features);
    const Array& s = p_.causal ? p_.chunk_s : p_.final_s.array;
    const Array& z = p_.causal ? p_.chunk_z : p_.final_z.array;
    const int64_t s_start =
        p_.causal ? record_ * p_.value_depth : offset_of(p_.final_s, batch_, head_, 0);
    const int64_t z_start = p_.causal ? record_ : offset_of(p_.final_z, batch_, head_, 0);
    for (int64_t term = 0; term < p_.depth; term += kTile) {
      const int depth = clip(p_.depth - term, kTile);
      stage_async<kType>(
          right_, {s, s_start + term * p_.value_depth + column_, p_.value_depth, depth, columns_});
      stage<kType>(left_, chunk_of(p_.q, term, depth), features);
      if (p_.causal) {
        stage<kType>(keys_, chunk_of(p_.k, term, depth), features);
      }
      wait_for_copies();
      sync_block();
      multiply<kType, Sum::over_rows>(num_, left_, right_, {tokens_, columns_, depth});
      if (p_.causal) {
        multiply<kType, Sum::over_columns>(scores_, left_, keys_, {tokens_, seen_tokens(), depth});
      }
      ATTNCHECK_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int row = tile_row(half);
        for (int d = lane_index() % kQuad; d < depth && row < tokens_; d += kQuad) {
          den_[half] += element<kType>(left_, row, d) * *address<float>(z, z_start + term + d);
        }
      }
      sync_block();
    }
  }

  // How many of the chunk's tokens the last row of this warp sees.
  ATTNCHECK_DEVICE int seen_tokens() const { return lesser(tokens_, (warp_index() + 1) * kStep); }

  ATTNCHECK_DEVICE void add_own_chunk() {
    ATTNCHECK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = tile_row(half);
      scores_.each(half, [&](int token, float& score) {
        score = token <= row ? score : 0;
        den_[half] += score;
      });
    }
    put<kType>(left_, scores_, tokens_, tokens_);
    const Window v = chunk_of(p_.v, column_, columns_);
    const bool non_finite = sync_block_any(stage_finite<kType>(right_, v));
    multiply<kType, Sum::over_rows>(num_, left_, right_, {tokens_, columns_, seen_tokens()});
    if (non_finite) {
      restore_non_finite(v);
    }
  }

  // The product took 0 for each NaN or Inf in v. They are added here, for the rows that see them.
  ATTNCHECK_DEVICE void restore_non_finite(const Window& v) {
    ATTNCHECK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = tile_row(half);
      ATTNCHECK_KEEP_LOOP
      for (int token = 0; token <= row && row < tokens_; ++token) {
        const float weight = element<kType>(left_, row, token);
        num_.each(half, [&](int column, float& sum) {
          const float value = column < columns_ ? load(v.array, v.index(token, column)) : 0;
          sum = is_finite(value) ? sum : sum + weight * value;
        });
      }
    }
  }

  ATTNCHECK_DEVICE void divide() {
    ATTNCHECK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float den = p_.scale * sum_across(kQuad, den_[half]);
      const bool zero = is_guarded(p_, den);
      const float factor = p_.scale / divisor_of(p_, den);
      num_.each(half,
                [&](int, float& sum) { sum = zero ? 0 : without_negative_zero(sum * factor); });
    }
  }

  ATTNCHECK_DEVICE void finish() {
    if (warp_index() * kStep < tokens_) {
      divide();
    }
    const Window out = chunk_of(p_.out, column_, columns_);
    emit(num_, tokens_, columns_, [&](int row, int column, int count, const Octet& octet) {
      store_octet(out.array, out.index(row, column), count, octet);
    });
  }

  const Linear& p_;
  int64_t column_;
  int64_t record_;  // the first row of this chunk's state
  int64_t token_;
  int64_t head_;
  int64_t batch_;
  int tokens_;
  int columns_;
  const Tile<kType> left_{0};
  const Tile<kType> right_{Tile<kType>::kBytes};
  const Tile<kType> keys_{2 * Tile<kType>::kBytes};
  TileSums num_;
  TileSums scores_;
  float den_[2] = {};  // of this lane's share of the terms
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
