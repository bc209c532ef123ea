// The gated delta rule in chunks of 64 tokens, in f32. Only DeltaScan walks the sequence: it solves
// for each chunk's updates and records the states. The other kernels take all chunks at once.
// Decays are running products, so none can overflow.
#pragma once

#include "optimized/cuda/kernels/delta_chunk.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// The state before a chunk.
ATTNCHECK_DEVICE Window state_before(const DeltaChunk& chunk, int64_t row, int64_t column) {
  const GatedDelta& p = chunk.p;
  const int64_t record = chunk.head * (p.chunks + 1) + chunk.index;
  return {p.states, (record * p.depth + row) * p.value_depth + column, p.value_depth,
          clip(p.depth - row, kTile), clip(p.value_depth - column, kTile)};
}

// Fills a tile with `x`, whose first channel is `channel`, times one kind of decay.
ATTNCHECK_DEVICE void stage_decayed(const DeltaChunk& chunk, const FloatTile& tile, const Window& x,
                                    const Array& factors, int64_t channel) {
  stage_in_turn<DType::f32>(tile, x, [&](int token, int column, float value) {
    return value * chunk.factor(factors, token, channel + column);
  });
}

// sums += the reader's rows times the state, which has decayed by then.
ATTNCHECK_DEVICE void read_state(const DeltaChunk& chunk, int64_t reader, int64_t column,
                                 TileSums& sums) {
  const FloatTile left(0);
  const FloatTile right(FloatTile::kBytes);
  for (int64_t channel = 0; channel < chunk.p.depth; channel += kTile) {
    const Window s = state_before(chunk, channel, column);
    stage_decayed(chunk, left, chunk.rows_of_reader(reader, channel), chunk.p.from_start, channel);
    stage_async<DType::f32>(right, s);
    sync_block();
    multiply<DType::f32, Sum::over_rows>(sums, left, right, {chunk.tokens(), s.columns, s.rows});
    sync_block();
  }
}

// A thread takes one gate through one chunk.
struct DecayProducts {
  static int64_t threads(const GatedDelta& p) { return p.heads * p.chunks * p.gates; }

  ATTNCHECK_DEVICE static void run(const GatedDelta& p, int64_t index) {
    const int64_t gate = peel(index, p.gates);
    const DeltaChunk chunk{p, index / p.chunks, index % p.chunks};
    float product = 1;
    for (int token = 0; token < chunk.tokens(); ++token) {
      const int64_t place = (chunk.first_token() + token) * p.gates + gate;
      const float decay = exists(p.log_decay) ? expf(load(p.log_decay, place)) : 1;
      product *= decay;
      chunk.factor(p.decays, token, gate) = decay;
      chunk.factor(p.from_start, token, gate) = product;
    }
    product = 1;
    for (int token = chunk.tokens() - 1; token >= 0; --token) {
      chunk.factor(p.to_end, token, gate) = product;
      product *= chunk.factor(p.decays, token, gate);
    }
  }
};

// A block takes one chunk of one reader, and gives each token's weight for the keys up to it. This
// is for one gate over all channels.
struct ChunkWeights {
  static constexpr int kResidentBlocks = 3;
  static constexpr int kSharedBytes = 2 * FloatTile::kBytes;

  static int64_t blocks(const GatedDelta& p) { return p.heads * p.chunks * p.readers; }

  ATTNCHECK_DEVICE static void run(const GatedDelta& p, int64_t block) {
    const int64_t reader = peel(block, p.readers);
    const DeltaChunk chunk{p, block / p.chunks, block % p.chunks};
    const FloatTile left(0);
    const FloatTile keys(FloatTile::kBytes);
    const int tokens = chunk.tokens();
    const int seen = lesser(tokens, (warp_index() + 1) * kStep);
    TileSums products;
    for (int64_t channel = 0; channel < p.depth; channel += kTile) {
      const Window k = chunk.window(p.k, p.depth, channel);
      stage_async<DType::f32>(keys, k);
      stage_async<DType::f32>(left, chunk.rows_of_reader(reader, channel));
      sync_block();
      multiply<DType::f32, Sum::over_columns>(products, left, keys, {tokens, seen, k.columns});
      sync_block();
    }
    chunk.decay_products(left, products);
    const Window to = chunk.weights(reader);
    const int key = thread_index();
    for (int token = 0; token < tokens && key < tokens; ++token) {
      *address<float>(to.array, to.index(token, key)) = *left.at(token, key);
    }
  }
};

// The same with a gate for each channel, in chunks of up to kChunk. That is no matrix product. A
// thread follows one key as it decays, four channels at a time, and sums its weights for some rows.
template <int kChunk>
struct ChannelWeights {
  static constexpr int kResidentBlocks = 3;
  static constexpr int kSharedBytes = 3 * FloatTile::kBytes;
  static constexpr int kRows = kChunk * kChunk / kThreads;

  static int64_t blocks(const GatedDelta& p) { return ChunkWeights::blocks(p); }

  ATTNCHECK_DEVICE static void age(Floats& key, const Floats& decays) {
    ATTNCHECK_UNROLL
    for (int i = 0; i < 4; ++i) {
      key.at[i] *= decays.at[i];
    }
  }

  ATTNCHECK_DEVICE static float inner(const Floats& a, const Floats& b) {
    return a.at[0] * b.at[0] + a.at[1] * b.at[1] + a.at[2] * b.at[2] + a.at[3] * b.at[3];
  }

  ATTNCHECK_DEVICE static void run(const GatedDelta& p, int64_t block) {
    const int64_t reader = peel(block, p.readers);
    const DeltaChunk chunk{p, block / p.chunks, block % p.chunks};
    const FloatTile left(0);
    const FloatTile keys(FloatTile::kBytes);
    const FloatTile decays(2 * FloatTile::kBytes);
    const int tokens = chunk.tokens();
    const int key = thread_index() % kChunk;
    const int first = thread_index() / kChunk * kRows;
    const bool has_work = key < lesser(tokens, first + kRows) && first < tokens;
    float sums[kRows] = {};
    for (int64_t channel = 0; channel < p.depth; channel += kTile) {
      const Window k = chunk.window(p.k, p.depth, channel);
      stage_async<DType::f32>(keys, k);
      stage_async<DType::f32>(left, chunk.rows_of_reader(reader, channel));
      stage_async<DType::f32>(decays, chunk.window(p.decays, p.gates, channel));
      sync_block();
      for (int column = 0; has_work && column < k.columns; column += 4) {
        const auto four = [&](const FloatTile& tile, int row) -> Floats {
          return view_as<Floats>(tile.at(row, column, 4));
        };
        Floats aged = four(keys, key);
        for (int row = key + 1; row < first; ++row) {
          age(aged, four(decays, row));
        }
        ATTNCHECK_UNROLL
        for (int i = 0; i < kRows; ++i) {
          if (const int row = first + i; row >= key && row < tokens) {
            if (row > key) {
              age(aged, four(decays, row));
            }
            sums[i] += inner(aged, four(left, row));
          }
        }
      }
      sync_block();
    }
    const Window to = chunk.weights(reader);
    ATTNCHECK_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (key < tokens && first + i < tokens) {
        *address<float>(to.array, to.index(first + i, key)) = sums[i];
      }
    }
  }
};

// A block owns 64 columns of one head's state, which no other column affects.
struct DeltaScan {
  static constexpr int kResidentBlocks = 3;
  static constexpr int kSharedBytes = 2 * FloatTile::kBytes;

  static int64_t blocks(const GatedDelta& p) { return p.heads * ceil_div(p.value_depth, kTile); }

  // Forward substitution, with a thread to each column. It reads no later row.
  ATTNCHECK_DEVICE static void solve_updates(const DeltaChunk& chunk, int64_t column) {
    const GatedDelta& p = chunk.p;
    const FloatTile overlaps(0);
    const FloatTile rows(FloatTile::kBytes);
    const Window v = chunk.window(p.v, p.value_depth, column);
    TileSums known;
    read_state(chunk, p.group, column, known);
    put<DType::f32>(rows, known, v.rows, v.columns);
    stage_async<DType::f32>(overlaps, chunk.weights(p.group));
    sync_block();
    const int own = thread_index();
    for (int token = 0; own < v.columns && token < v.rows; ++token) {
      float sum = *rows.at(token, own);
      for (int earlier = 0; earlier < token; ++earlier) {
        sum += *overlaps.at(token, earlier) * *rows.at(earlier, own);
      }
      const int64_t place = v.index(token, own);
      const float update = load(p.beta, chunk.first_token() + token) * (load(p.v, place) - sum);
      *rows.at(token, own) = update;
      *address<float>(p.updates, place) = update;
    }
    sync_block();
  }

  ATTNCHECK_DEVICE static void record_next_state(const DeltaChunk& chunk, int64_t column) {
    const GatedDelta& p = chunk.p;
    const FloatTile keys(0);
    const FloatTile updates(FloatTile::kBytes);
    stage_async<DType::f32>(updates, chunk.window(p.updates, p.value_depth, column));
    for (int64_t channel = 0; channel < p.depth; channel += kTile) {
      const Window s = state_before(chunk, channel, column);
      stage_decayed(chunk, keys, chunk.window(p.k, p.depth, channel), p.to_end, channel);
      sync_block();
      TileSums added;
      multiply_f32<Sum::over_rows, Sum::over_rows>(added, keys, updates,
                                                   {s.rows, s.columns, chunk.tokens()});
      emit(added, s.rows, s.columns, [&](int row, int first, int count, const Octet& octet) {
        const float decay = chunk.factor(p.from_start, chunk.tokens() - 1, channel + row);
        Octet next = load_octet(p.states, s.index(row, first), count);
        update(next, [&](int i, float value) { return decay * value + octet.at[i]; });
        store_octet(p.states, s.index(row, first) + p.depth * p.value_depth, count, next);
      });
      sync_block();
    }
  }

  // Calls visit(place among the records, place in state_s or final_s) for this thread's elements.
  template <class Visit>
  ATTNCHECK_DEVICE static void each_of_state(const DeltaChunk& chunk, int64_t column, Visit visit) {
    const GatedDelta& p = chunk.p;
    const Window s = state_before(chunk, 0, column);
    const int64_t first = chunk.head * p.depth * p.value_depth + column;
    for (int64_t i = thread_index(); i < p.depth * s.columns; i += kThreads) {
      const int64_t place = i / s.columns * p.value_depth + i % s.columns;
      visit(s.offset + place, first + place);
    }
  }

  ATTNCHECK_DEVICE static void run(const GatedDelta& p, int64_t block) {
    const int64_t column = peel(block, ceil_div(p.value_depth, kTile)) * kTile;
    each_of_state({p, block, 0}, column, [&](int64_t record, int64_t place) {
      store(p.states, record, exists(p.state_s) ? load(p.state_s, place) : 0);
    });
    sync_block();
    for (int64_t index = 0; index < p.chunks; ++index) {
      if (exists(p.beta)) {
        solve_updates({p, block, index}, column);
      }
      record_next_state({p, block, index}, column);
    }
    each_of_state({p, block, p.chunks}, column, [&](int64_t record, int64_t place) {
      store(p.final_s, place, load(p.states, record));
    });
  }
};

// A block takes one chunk of one query head, and 64 columns of the output.
struct DeltaAnswers {
  static constexpr int kResidentBlocks = 3;
  static constexpr int kSharedBytes = 2 * FloatTile::kBytes;

  static int64_t blocks(const GatedDelta& p) {
    return p.heads * p.chunks * p.group * ceil_div(p.value_depth, kTile);
  }

  // The product took 0 for each NaN or Inf in `u`. They are added here, for the rows that see them.
  ATTNCHECK_DEVICE static void restore_non_finite(TileSums& sums, const FloatTile& weights,
                                                  const Window& u) {
    ATTNCHECK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = tile_row(half);
      ATTNCHECK_KEEP_LOOP
      for (int token = 0; token <= row && row < u.rows; ++token) {
        sums.each(half, [&](int column, float& sum) {
          const float value = column < u.columns ? load(u.array, u.index(token, column)) : 0;
          sum = is_finite(value) ? sum : sum + *weights.at(row, token) * value;
        });
      }
    }
  }

  ATTNCHECK_DEVICE static void run(const GatedDelta& p, int64_t block) {
    const int64_t column = peel(block, ceil_div(p.value_depth, kTile)) * kTile;
    const int64_t reader = peel(block, p.group);
    const DeltaChunk chunk{p, block / p.chunks, block % p.chunks};
    TileSums sums;
    read_state(chunk, reader, column, sums);

    const FloatTile weights(0);
    const FloatTile updates(FloatTile::kBytes);
    const Window u = chunk.window(p.updates, p.value_depth, column);
    stage_async<DType::f32>(weights, chunk.weights(reader));
    const bool non_finite = sync_block_any(stage_finite<DType::f32>(updates, u));
    const int seen = lesser(u.rows, (warp_index() + 1) * kStep);
    multiply<DType::f32, Sum::over_rows>(sums, weights, updates, {u.rows, u.columns, seen});
    if (non_finite) {
      restore_non_finite(sums, weights, u);
    }

    const Window out = chunk.of_reader(p.out, reader, p.value_depth, column);
    emit(sums, out.rows, out.columns, [&](int row, int first, int count, Octet octet) {
      update(octet, [&](int, float sum) { return without_negative_zero(p.scale * sum); });
      store_octet(out.array, out.index(row, first), count, octet);
    });
  }
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
