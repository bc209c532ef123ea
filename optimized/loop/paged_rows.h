// One head's keys or values, read a row at a time from the pages of a pool.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/tensor.h"

namespace attncheck::loop {

template <class T>
class PagedRows {
 public:
  // `pool` is [P,Hkv,S,·].
  PagedRows(const Tensor& pool, int64_t head, std::span<const int64_t> pages)
      : columns(pool.dim(3)), pool_(pool), head_(head), pages_(pages), row_(columns) {}

  // Valid until the next call.
  const T* operator[](int64_t key) const {
    const Shape& strides = pool_.strides();
    const int64_t slots = pool_.dim(2);
    const int64_t start =
        pages_[key / slots] * strides[0] + head_ * strides[1] + key % slots * strides[2];
    if (pool_.dtype() == DType::f64) {
      read<double>(start, [](double x) { return x; });
    } else if (pool_.dtype() == DType::f32) {
      read<float>(start, [](float x) { return x; });
    } else if (pool_.dtype() == DType::f16) {
      read<uint16_t>(start, [](uint16_t bits) { return from_f16_bits(bits); });
    } else {
      read<uint16_t>(start, [](uint16_t bits) { return from_bf16_bits(bits); });
    }
    return row_.data();
  }

  const int64_t columns;

 private:
  template <class Stored, class Widen>
  void read(int64_t start, Widen widen) const {
    const Stored* stored = reinterpret_cast<const Stored*>(pool_.data()) + start;
    const int64_t step = pool_.strides()[3];
    for (int64_t column = 0; column < columns; ++column) {
      row_[column] = static_cast<T>(widen(stored[column * step]));
    }
  }

  const Tensor& pool_;
  int64_t head_;
  std::span<const int64_t> pages_;
  mutable std::vector<T> row_;
};

}  // namespace attncheck::loop
