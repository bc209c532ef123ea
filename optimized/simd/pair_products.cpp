#include "optimized/simd/pair_products.h"

#include <cmath>

#include "optimized/simd/tiles/pairs.h"

namespace attncheck::simd {
namespace {

constexpr int64_t pairs_in(int64_t count) {
  return blocks_of(2, count);
}

}  // namespace

bool PairProducts::serve(const Attention& attention) {
  const auto is_bf16 = [](const Heads& heads) { return heads.first.dtype == DType::bf16; };
  // The instruction flushes a subnormal q·k. Times this, the loss is still far below f32's
  // rounding.
  constexpr double kLargestScale = 0x1p64;
  return is_bf16(attention.q) && is_bf16(attention.k) && is_bf16(attention.v) &&
         std::abs(attention.options.scale) <= kLargestScale && !attention.linear_weights &&
         has_pair_products();
}

PairProducts::PairProducts(Source queries, int64_t lanes, int64_t key_width, int64_t value_width)
    : queries_(queries),
      lanes_(lanes),
      key_width_(key_width),
      value_width_(value_width),
      query_pairs_(Buffer::uninitialized(pairs_in(key_width), lanes)),
      key_pairs_(kKeyTile, pairs_in(key_width), 0),
      value_pairs_(Buffer::uninitialized(pairs_in(kKeyTile), value_width)),
      weight_pairs_(Buffer::uninitialized(pairs_in(kKeyTile), lanes)) {
  pair_rows(queries, key_width, lanes, query_pairs_);
}

void PairProducts::score(KeyRows& keys, int64_t first, int64_t count, Target scores,
                         Upcoming upcoming) const {
  keys.read_pairs(first, count, key_pairs_);
  multiply_pairs({count, lanes_, pairs_in(key_width_), as_is(key_pairs_), query_pairs_, scores},
                 upcoming);
  // The instruction takes a subnormal number as 0. Beside a huge query that would change the
  // answer, so such a key is scored again in f32.
  if (!has_subnormals(key_pairs_.data(), count * key_pairs_.stride())) {
    return;
  }
  for (int64_t key = 0; key < count; ++key) {
    if (has_subnormals(key_pairs_[key], key_pairs_.stride())) {
      multiply(
          {1, lanes_, key_width_, as_is(keys.tile(first + key, 1)), queries_, scores.from(key)});
    }
  }
}

void PairProducts::add_values(Source values, Source weights, int64_t count, Target sums,
                              const float* rescales, Upcoming upcoming) const {
  pair_rows(values, count, padded(value_width_), value_pairs_);
  pair_rows(weights, count, lanes_, weight_pairs_);
  multiply_pairs({value_width_, lanes_, pairs_in(count), transposed(value_pairs_), weight_pairs_,
                  sums, sums, rescales},
                 upcoming);
}

}  // namespace attncheck::simd
