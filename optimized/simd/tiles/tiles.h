// The vector routines. Only these are compiled for each instruction set and chosen at run time.
//
// A number of `lanes`, `columns` or a `count` of padded floats is a multiple of kLanes. No routine
// mixes lanes unless it says so, so padding may hold anything.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/dtype.h"

namespace attncheck::simd {

// The floats in the widest vector.
inline constexpr int64_t kLanes = 16;

constexpr int64_t blocks_of(int64_t size, int64_t count) {
  return (count + size - 1) / size;
}

constexpr int64_t padded(int64_t count) {
  return blocks_of(kLanes, count) * kLanes;
}

// Rows of adjacent floats.
template <class T>
struct Tile {
  T* data = nullptr;
  int64_t stride = 0;

  T* operator[](int64_t row) const { return data + row * stride; }
  Tile from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
  operator Tile<const T>() const { return {data, stride}; }
};

using Source = Tile<const float>;
using Target = Tile<float>;

// A product's left factor is read one number at a time, so transposing it is free.
struct Factor {
  const float* data;
  int64_t row_stride;
  int64_t depth_stride;
};

inline Factor as_is(Source tile) {
  return {tile.data, tile.stride, 1};
}

inline Factor transposed(Source tile) {
  return {tile.data, 1, tile.stride};
}

// Memory that the caller needs next. A product fetches it a little at a time as it computes.
struct Upcoming {
  const std::byte* data = nullptr;
  int64_t bytes = 0;
};

// out = left·right + addend ⊙ addend_scales, with one scale for each column. Each element is summed
// in order of depth, so its bits do not depend on how rows and columns are split up.
struct Product {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  Factor left;
  Source right;
  Target out;
  Source addend = {};  // optional, and may be `out`
  const float* addend_scales = nullptr;
  // Both are optional: the row of `left` that each row takes, and where it goes in place of `out`.
  const int64_t* left_rows = nullptr;
  float* const* out_rows = nullptr;
  int64_t ahead = 0;  // the memory this many floats after each of `out_rows` is needed next
};

void multiply(const Product& product, Upcoming upcoming = {});

// Padded rows that may lie anywhere, as in the pages of a cache.
using RowList = std::span<const float* const>;

// As Upcoming, for such rows in any type.
struct UpcomingRows {
  std::span<const std::byte* const> rows;
  int64_t bytes = 0;  // of each
};

// out[i][j] = left[i]·right[j]: for so few rows that transposing `right` would cost more than the
// product. Only `depth` is padded here, with zeros. Writes padded(right.size()) columns.
void dot_rows(Source left, int64_t left_rows, RowList right, int64_t depth, Target out,
              UpcomingRows upcoming = {});

// out[i] = Σ weights[j][i] · terms[j], summed in order of j, for `rows` values of i.
struct WeightedRows {
  int64_t rows;
  int64_t columns;
  Source weights;
  RowList terms;
  Target out;
};

void weigh_rows(const WeightedRows& sum, UpcomingRows upcoming = {});

// to[i] = descale · the first `channels` values of rows[i], which hold e4m3 or q8_0. Any sizes.
void widen_codes(DType type, std::span<const std::byte* const> rows, int64_t channels,
                 float descale, Target to);

// Runs independent multiply-adds from registers, and returns the number of floating operations.
double multiply_add_burst(int64_t rounds);

// The instruction set in use.
const char* target_name();

// Copies or adds padded rows.
enum class Transfer { copy, add };
void transfer_rows(Transfer transfer, const float* const* from, float* const* to, int64_t rows,
                   int64_t columns);

// These five take any sizes.
void transpose(Source from, int64_t rows, int64_t columns, Target to);
void widen(DType dtype, const std::byte* from, int64_t count, float* to);
void narrow(const float* from, int64_t count, DType dtype, std::byte* to);
bool all_finite(Source tile, int64_t rows, int64_t columns);
// to = (from - mean) / √(variance + epsilon) · gains + shifts, with a mean of 0 unless `centre`.
struct Norm {
  float epsilon;
  bool centre = false;
  const float* gains = nullptr;
  const float* shifts = nullptr;
};
void normalize_rows(const Norm& norm, Source from, int64_t rows, int64_t columns, Target to);

// to = scale · φ(from + offset)
struct FeatureMap {
  bool elu1 = true;
  float offset = 0;
  float scale = 1;
};
void map_features(const FeatureMap& map, const float* from, int64_t count, float* to);

// up ⊙= silu(gate)
void gate_by_silu(const float* gate, int64_t count, float* up);

// What happens to a tile of q·k, which has a row for each key and a lane for each query.
struct ScoreEdit {
  float hidden;  // the score of a hidden key
  // Key `row` is `row - offsets[lane] + origin` places ahead of the query, and visible where
  // `row - offsets[lane]` is from `lowest` to `highest` and the bias is not -inf.
  const float* offsets;
  float lowest;
  float highest;
  float origin = 0;
  Source bias = {};
  float scale = 1;
  float softcap = 0;
  const float* slopes = nullptr;
  float* seen = nullptr;  // set to 1 in each lane that sees a key

  bool shows(int64_t row, int64_t lane) const;
};
void edit_scores(const ScoreEdit& edit, Target scores, int64_t rows, int64_t lanes);

// A step of the online softmax down each lane: scores become exp(scale · (score - highest)), and
// `rescales` gets the factor by which the new `highest` shrinks all earlier terms.
struct OnlineSoftmax {
  float scale;  // positive
  float* highest;
  float* totals;
  float* rescales;
};
void exponentiate(const OnlineSoftmax& state, Target scores, int64_t rows, int64_t lanes);

// The way back through a softmax. Scores become the weights exp(scale · score - lse), and the
// weights' gradients become those of the scores, weight · (gradient - mean): 0 where the weight is.
struct FinishedSoftmax {
  float scale;
  const float* lse;
  const float* means;
};
void differentiate_softmax(const FinishedSoftmax& state, Target scores, Target gradients,
                           int64_t rows, int64_t lanes);

// gradients ⊙= 1 - tanh²(factor · products), and a gradient of 0 stays 0.
void through_softcap(float factor, Source products, Target gradients, int64_t rows, int64_t lanes);

// Sums down each lane, of the numbers and of their magnitudes.
void sum_lanes(Source tile, int64_t rows, int64_t lanes, float* sums, float* magnitudes);

// Adding 0 last clears the sign that a hidden value can leave on a zero.
// tile = tile / divisors + 0
void divide_lanes(Target tile, int64_t rows, int64_t lanes, const float* divisors);

}  // namespace attncheck::simd
