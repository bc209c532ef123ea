// How the GPU oracle's kernels see memory, and the rows that they work on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "reference/budgets/rounding.h"

namespace attncheck::reference::gpu {

// Stops a block that runs on the CPU.
[[noreturn]] void fail_out_of_bounds(int64_t index, int64_t size);

// Elements on the device. Only kernels may index it.
template <class T>
struct Span {
  T* data = nullptr;
  int64_t size = 0;

  ATTNCHECK_HOST_DEVICE bool exists() const { return data != nullptr; }

  ATTNCHECK_HOST_DEVICE T& operator[](int64_t index) const {
#ifndef __CUDACC__
    if (index < 0 || index >= size) [[unlikely]] {
      fail_out_of_bounds(index, size);
    }
#endif
    return data[index];
  }

  Span part(int64_t first, int64_t count) const {
    return {data + first, count};
  }
};

// The places of a tensor's elements. Axes of 1 are put in front of fewer than four, and every axis
// of 1 broadcasts.
struct Axes {
  int64_t shape[4] = {};
  int64_t strides[4] = {};

  ATTNCHECK_HOST_DEVICE int64_t offset(int64_t a, int64_t b, int64_t c, int64_t d) const {
    return a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
  }
  ATTNCHECK_HOST_DEVICE int64_t heads() const { return shape[0] * shape[1]; }
  ATTNCHECK_HOST_DEVICE int64_t rows() const { return shape[2]; }
  ATTNCHECK_HOST_DEVICE int64_t width() const { return shape[3]; }
};

// An input or a result, in a floating type or boolean.
struct Elements {
  Span<std::byte> memory;
  int64_t first_byte = 0;
  DType dtype = DType::f32;
  Axes axes;

  ATTNCHECK_HOST_DEVICE bool exists() const { return memory.exists(); }
};

// In f64, or in f32 if they are only bounds.
struct Numbers {
  Span<double> wide;
  Span<float> narrow;

  ATTNCHECK_HOST_DEVICE double get(int64_t i) const { return wide.exists() ? wide[i] : narrow[i]; }

  ATTNCHECK_HOST_DEVICE void set(int64_t i, double value) const {
    if (wide.exists()) {
      wide[i] = value;
    } else {
      narrow[i] = static_cast<float>(value);
    }
  }
};

// A matrix, or a product of two, with the same for their sizes and their squares.
struct Moments {
  Numbers values;
  Numbers sizes;
  Numbers squares;
};

// One sequence's share of an output's answers.
struct Output {
  Span<ElementAnswer> answers;  // of the whole output
  int64_t first = 0;
  Axes axes;
  PlainFormat format = {};
  ValueSteps steps = {};
  int number = 0;  // among the problem's outputs

  ATTNCHECK_HOST_DEVICE bool exists() const { return answers.exists(); }
  ATTNCHECK_HOST_DEVICE ElementAnswer& at(int64_t a, int64_t b, int64_t c, int64_t d) const {
    return answers[first + axes.offset(a, b, c, d)];
  }
};

// The side of a tile of a matrix product.
inline constexpr int kTile = 128;
// Keys whose visibility one word holds.
inline constexpr int kKeysPerWord = 32;

ATTNCHECK_HOST_DEVICE int64_t parts_of(int64_t count, int64_t part) {
  return (count + part - 1) / part;
}

struct KeyRange {
  int64_t begin;
  int64_t end;

  ATTNCHECK_HOST_DEVICE int64_t size() const { return end - begin; }
};

struct Query {
  KeyRange band;  // it sees no key outside
  int64_t position;
  double span;  // see base_of_scores
};

// A key head of one batch item. Its rows are the queries of all heads that read it, head by head.
struct Head {
  int64_t b;
  int64_t key_head;
  int64_t first_query_head;
  int64_t keys;
  double largest_value;
};

// What hides keys beside the band, or is added to the scores. Each may be absent.
struct Masking {
  Elements mask;
  Elements bias;
  Elements slopes;
  Elements sinks;
};

// The same rows of some heads, which are worked on together. Its arrays have three shapes:
//   by query [heads, rows, channels], by key [heads, keys, channels], by pair [heads, rows, pitch].
// A row of pairs holds only the keys that its tile sweeps.
struct Pass {
  Span<Head> heads;
  Span<Query> queries;   // [B, length]
  Span<KeyRange> swept;  // [B, tiles_per_head]. Each begins at a multiple of kTile.
  int64_t length;
  int64_t keys;
  int64_t tiles_per_head;
  int64_t pitch;      // a multiple of kKeysPerWord
  int64_t first_row;  // a multiple of kTile
  int64_t rows;

  ATTNCHECK_HOST_DEVICE int64_t all_rows() const { return heads.size * rows; }
  ATTNCHECK_HOST_DEVICE int64_t all_keys() const { return heads.size * keys; }
  ATTNCHECK_HOST_DEVICE int64_t words() const { return pitch / kKeysPerWord; }
};

}  // namespace attncheck::reference::gpu
