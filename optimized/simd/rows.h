// Views of stored matrices, and the f32 buffers that tiles of them are copied to.
#pragma once

#include <memory>

#include "core/tensor.h"
#include "optimized/simd/tiles/tiles.h"

namespace attncheck::simd {

// Aligned rows of padded(columns) floats, with no gaps between them.
class Buffer {
 public:
  Buffer() = default;
  Buffer(int64_t rows, int64_t columns, float fill);
  // For large buffers that are written before they are read.
  static Buffer uninitialized(int64_t rows, int64_t columns);

  float* data() const { return data_.get(); }
  int64_t stride() const { return stride_; }
  float* operator[](int64_t row) const { return data() + row * stride_; }
  Target from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride_}; }
  operator Target() const { return from(0); }
  operator Source() const { return from(0); }

 private:
  struct Release {
    void operator()(float* data) const;
  };

  std::unique_ptr<float, Release> data_;
  int64_t stride_ = 0;
};

// A matrix of any floating type and strides. It does not keep its tensor alive.
struct Rows {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  int64_t count = 0;
  int64_t width = 0;
  int64_t stride = 0;  // between rows, in elements
  int64_t step = 1;    // between columns

  // The last two axes, at index 0 of the others. A vector is one row.
  static Rows of(const Tensor& tensor);
  static Rows of(Target tile, int64_t count, int64_t width);

  Rows moved(int64_t elements) const;
  Rows slice(int64_t first, int64_t rows) const;
  Rows columns(int64_t first, int64_t columns) const;
  Rows transposed() const { return {data, dtype, width, count, step, stride}; }

  // Up to `rows` rows from `first` on, which may be past the end. Nothing if they have gaps.
  Upcoming upcoming(int64_t first, int64_t rows) const;

  void read(Target to) const;
  void read_transposed(Target to) const;
  // For a type of 16 bits: the elements as they are stored, two in the place of each float.
  void read_pairs(Target to) const;
  // The rows as padded floats: in place where they are stored so, or else copied to `spare`.
  Source floats(Target spare) const;
  bool is_padded_floats() const;
  // For f32 with a `step` of 1.
  Target in_place() const { return {reinterpret_cast<float*>(data), stride}; }

  // These need `step` to be 1.
  void write(Source from) const;
  void write_transposed(Source from) const;
};

// A matrix for each batch item and head.
struct Heads {
  Rows first;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;

  // From [B,H,L,D].
  static Heads of(const Tensor& tensor);
  // From a buffer that holds each head's `length` rows in turn.
  static Heads stacked(Target buffer, int64_t heads, int64_t length, int64_t width);

  Rows at(int64_t batch, int64_t head) const {
    return first.moved(batch * batch_stride + head * head_stride);
  }
};

// All but the last axis as one. Copies only where the strides require it.
Tensor flattened(const Tensor& tensor);

// to += factor · from
inline void add_scaled(const float* from, float factor, int64_t count, float* to) {
  for (int64_t i = 0; i < count; ++i) {
    to[i] += factor * from[i];
  }
}

inline void add_rows(Source from, int64_t rows, int64_t columns, Target to) {
  for (int64_t row = 0; row < rows; ++row) {
    add_scaled(from[row], 1, columns, to[row]);
  }
}

}  // namespace attncheck::simd
