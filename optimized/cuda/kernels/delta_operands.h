// The part of the delta rule on tensor cores that needs no state, and so takes all chunks at once.
// With ~ for a decay, it leaves Q~, K~, the weights upto(Q·K~ᵀ), and the inverse
// T = (I + below(β·K·K~ᵀ))⁻¹. MmaDelta says where each goes.
#pragma once

#include "optimized/cuda/kernels/delta_chunk.h"
#include "optimized/cuda/kernels/panels.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// A block takes one chunk of one query head, or of the key head.
template <DType kType>
class DeltaOperands {
  static_assert(2 * kLongestMmaChunk <= kTile, "the inverse lies below the weights in one tile");

 public:
  static constexpr int kResidentBlocks = 4;
  static constexpr int kSharedBytes = greater(2 * Tile<kType>::kBytes, FloatTile::kBytes);

  static int64_t blocks(const MmaDelta& m) {
    return m.rule.heads * m.rule.chunks * (m.rule.group + 1);
  }

  ATTNCHECK_DEVICE static void run(const MmaDelta& m, int64_t block) {
    const GatedDelta& p = m.rule;
    const int64_t reader = peel(block, p.group + 1);
    const DeltaOperands self(m, {p, block / p.chunks, block % p.chunks}, reader);
    TileSums products;
    self.pass_over_channels(products);
    if (reader == p.group) {
      self.store_factors();
    }
    if (reader < p.readers) {
      self.store_weights(products);
    }
  }

 private:
  ATTNCHECK_DEVICE DeltaOperands(const MmaDelta& m, const DeltaChunk& chunk, int64_t reader)
      : m_(m), p_(m.rule), chunk_(chunk), reader_(reader) {}

  // Stores `octet` rounded, and leaves in it what the rounding lost.
  template <DType kPart>
  ATTNCHECK_DEVICE static void store_part(const Array& to, int64_t index, Octet& octet) {
    const Words words = pack_octet<kPart>(octet);
    view_as<Words>(address<uint16_t>(to, index, kOctet)) = words;
    const Octet stored = widen_octet<kPart>(words);
    update(octet, [&](int i, float x) { return x - stored.at[i]; });
  }

  ATTNCHECK_DEVICE Octet decayed(Octet octet, const Array& factors, int token,
                                 int64_t channel) const {
    if (p_.gates == 1) {
      const float factor = chunk_.factor(factors, token, 0);
      update(octet, [&](int, float x) { return x * factor; });
    } else {
      const int64_t index = (chunk_.first_token() + token) * p_.gates + channel;
      const Octet own = read_floats(address<float>(factors, index, kOctet));
      update(octet, [&](int i, float x) { return x * own.at[i]; });
    }
    return octet;
  }

  // `index` is the octet's in q or k.
  ATTNCHECK_DEVICE void store_decayed(const Octet& x, int token, int64_t channel,
                                      int64_t index) const {
    const int64_t plane = p_.k.size;
    if (reader_ < p_.readers) {
      Octet reading = decayed(x, p_.from_start, token, channel);
      const bool is_query = reader_ < p_.group;
      store_part<kType>(is_query ? m_.queries : m_.keys, is_query ? index : plane + index, reading);
    }
    if (reader_ < p_.group) {
      return;
    }
    Octet writing = decayed(x, p_.to_end, token, channel);
    if (exists(p_.beta)) {
      store_part<kType>(m_.keys, index, writing);
      return;
    }
    ATTNCHECK_UNROLL
    for (int part = 0; part < kKeyParts; ++part) {
      store_part<DType::bf16>(m_.keys, part * plane + index, writing);
    }
  }

  // Stores the decayed rows. Under one gate for all channels, it also sums their plain products
  // with the keys.
  ATTNCHECK_DEVICE void pass_over_channels(TileSums& products) const {
    const Tile<kType> own(0);
    const Tile<kType> keys(reader_ < p_.group ? Tile<kType>::kBytes : 0);
    const bool multiplies = reader_ < p_.readers && p_.gates == 1;
    for (int64_t channel = 0; channel < p_.depth; channel += kTile) {
      const Window x = chunk_.rows_of_reader(reader_, channel);
      fetch_window(own, x);
      if (multiplies && reader_ < p_.group) {
        fetch_window(keys, chunk_.window(p_.k, p_.depth, channel));
      }
      wait_for_copies();
      sync_block();
      if (multiplies) {
        multiply<kType, Sum::over_columns>(products, own, keys, {x.rows, x.rows, x.columns});
      }
      each_octet(x.rows, x.columns, [&](int token, int column) {
        const Octet octet = widen_octet<kType>(view_as<Words>(own.at(token, column, kOctet)));
        store_decayed(octet, token, channel + column, x.index(token, column));
      });
      sync_block();
    }
  }

  ATTNCHECK_DEVICE void store_factors() const {
    const int tokens = chunk_.tokens();
    const int64_t first = chunk_.record() * (p_.chunk + p_.depth);
    for (int i = thread_index(); i < p_.chunk + p_.depth; i += kThreads) {
      float factor = 0;
      if (i >= p_.chunk) {
        factor = chunk_.factor(p_.from_start, tokens - 1, i - p_.chunk);
      } else if (i < tokens && exists(p_.beta)) {
        factor = load(p_.beta, chunk_.first_token() + i);
      }
      *address<float>(m_.factors, first + i) = factor;
    }
  }

  // Forward substitution in f32, with a thread to each column. It reads no later row.
  ATTNCHECK_DEVICE void invert(const FloatTile& tile) const {
    const int column = thread_index();
    const int tokens = chunk_.tokens();
    for (int token = column; token < tokens; ++token) {
      float sum = 0;
      for (int earlier = column; earlier < token; ++earlier) {
        sum += *tile.at(token, earlier) * *tile.at(kLongestMmaChunk + earlier, column);
      }
      *tile.at(kLongestMmaChunk + token, column) =
          token == column ? 1 : -load(p_.beta, chunk_.first_token() + token) * sum;
    }
  }

  ATTNCHECK_DEVICE void store_weights(TileSums& products) const {
    const FloatTile tile(0);
    const int tokens = chunk_.tokens();
    if (p_.gates == 1) {
      chunk_.decay_products(tile, products);
    } else {
      stage_in_turn<DType::f32>(tile, chunk_.weights(reader_), [](int, int, float x) { return x; });
    }
    sync_block();
    const bool inverts = reader_ == p_.group;
    if (inverts) {
      invert(tile);
      sync_block();
    }
    const int64_t first = (chunk_.record() * (p_.group + kInverseParts) + reader_) * p_.chunk;
    each_octet(tokens, p_.chunk, [&](int token, int column) {
      Octet octet = read_floats(tile.at((inverts ? kLongestMmaChunk : 0) + token, column, kOctet));
      update(octet, [&](int i, float x) { return column + i <= token ? x : 0; });
      for (int64_t part = 0; part < (inverts ? kInverseParts : 1); ++part) {
        store_part<kType>(m_.mixers, (first + part * p_.chunk + token) * p_.chunk + column, octet);
      }
    });
  }

  const MmaDelta& m_;
  const GatedDelta& p_;
  const DeltaChunk chunk_;
  const int64_t reader_;
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
