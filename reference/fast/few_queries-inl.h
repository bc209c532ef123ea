// The sweep's products for a panel that is mostly empty, as in decoding. They are vectorized across
// channels, and read each key and value once. Compiled once for each instruction set.
#if defined(ATTNCHECK_FAST_FEW_QUERIES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNCHECK_FAST_FEW_QUERIES_INL_H
#undef ATTNCHECK_FAST_FEW_QUERIES_INL_H
#else
#define ATTNCHECK_FAST_FEW_QUERIES_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>

#include "reference/fast/panel.h"
#include "reference/fast/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::reference::fast::HWY_NAMESPACE {

// From one more query on, the narrowest panel takes fewer instructions.
constexpr int64_t kFewQueries = 4;

// Σ q·k for each of the keys, to one column of a panel.
inline void dot_keys(const Strided& keys, const double* query, double* column, int64_t width) {
  for (int64_t j = 0; j < keys.rows; ++j) {
    const double* key = keys.data + j * keys.row_stride;
    Vec first = all(0);
    Vec second = all(0);
    int64_t c = 0;
    for (; c + 2 * kLanes <= keys.columns; c += 2 * kLanes) {
      first = hn::MulAdd(get(query + c), get(key + c), first);
      second = hn::MulAdd(get(query + c + kLanes), get(key + c + kLanes), second);
    }
    double sum = sum_of(first + second);
    for (; c < keys.columns; ++c) {
      sum += query[c] * key[c];
    }
    column[j * width] = sum;
  }
}

// Σ |q·k| and Σ (q·k)², likewise.
inline void size_keys(const Strided& keys, const double* query, double* sizes, double* squares,
                      int64_t width) {
  for (int64_t j = 0; j < keys.rows; ++j) {
    const double* key = keys.data + j * keys.row_stride;
    Vec size_lanes = all(0);
    Vec square_lanes = all(0);
    int64_t c = 0;
    for (; c + kLanes <= keys.columns; c += kLanes) {
      const Vec term = get(query + c) * get(key + c);
      size_lanes = size_lanes + hn::Abs(term);
      square_lanes = hn::MulAdd(term, term, square_lanes);
    }
    double size = sum_of(size_lanes);
    double square = sum_of(square_lanes);
    for (; c < keys.columns; ++c) {
      const double term = query[c] * key[c];
      size += std::abs(term);
      square += term * term;
    }
    sizes[j * width] = size;
    squares[j * width] = square;
  }
}

// One query's columns of a tile's panels, and of those of SweepResult.
struct ValueColumns {
  const double* weights;
  const double* errors;
  const double* variances;
  std::array<double*, 4> sums;  // out, sizes, spread and variance
  int64_t width;
};

// Each sum is a chain of dependent steps, so several vectors of channels go at once.
template <int kVectors, class D>
HWY_INLINE void add_channels(D d, const Strided& values, int64_t first, const ValueColumns& query) {
  constexpr int64_t kCount = hn::MaxLanes(d);
  hn::Vec<D> sums[kVectors][4];
  for (auto& of_vector : sums) {
    std::fill_n(of_vector, 4, hn::Zero(d));
  }
  for (int64_t j = 0; j < values.rows; ++j) {
    const auto weight = hn::Set(d, query.weights[j * query.width]);
    const auto error = hn::Set(d, query.errors[j * query.width]);
    const auto variance = hn::Set(d, query.variances[j * query.width]);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const auto value = hn::LoadU(d, values.data + j * values.row_stride + first + v * kCount);
      sums[v][0] = hn::MulAdd(weight, value, sums[v][0]);
      sums[v][1] = hn::MulAdd(weight, hn::Abs(value), sums[v][1]);
      sums[v][2] = hn::MulAdd(error, hn::Abs(value), sums[v][2]);
      sums[v][3] = hn::MulAdd(variance, value * value, sums[v][3]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < 4 * kVectors; ++i) {
    double lanes[kCount];
    hn::StoreU(sums[i / 4][i % 4], d, lanes);
    double* to = query.sums[i % 4] + (first + i / 4 * kCount) * query.width;
    for (int64_t lane = 0; lane < kCount; ++lane) {
      to[lane * query.width] += lanes[lane];
    }
  }
}

inline void add_value_rows(const Strided& values, const ValueColumns& query) {
  int64_t c = 0;
  for (; c + 2 * kLanes <= values.columns; c += 2 * kLanes) {
    add_channels<2>(Doubles(), values, c, query);
  }
  for (; c + kLanes <= values.columns; c += kLanes) {
    add_channels<1>(Doubles(), values, c, query);
  }
  for (; c < values.columns; ++c) {
    add_channels<1>(hn::CappedTag<double, 1>(), values, c, query);
  }
}

}  // namespace attncheck::reference::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
