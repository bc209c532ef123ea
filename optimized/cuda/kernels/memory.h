// Every access to global and shared memory goes through here, so that cuda-host can check it.
// Element types are looked up at run time: the branch is uniform, and saves many instantiations.
#pragma once

#include <cstring>

#include "optimized/cuda/kernels/platform.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// Moved by one load or store.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
};

using Words = Vector<uint32_t, 4>;
using Floats = Vector<float, 4>;

// What one thread handles at a time: 16 bytes of a 16-bit type.
inline constexpr int kOctet = 8;

struct Octet {
  float at[kOctet];
};

template <class V, class T>
ATTNCHECK_DEVICE V& view_as(T* pointer) {
  check_alignment(pointer, sizeof(V));
  return *reinterpret_cast<V*>(pointer);
}

ATTNCHECK_ANYWHERE bool exists(const Array& array) {
  return array.data != nullptr;
}

ATTNCHECK_ANYWHERE bool is_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % sizeof(Words) == 0;
}

ATTNCHECK_DEVICE int64_t offset_of(const Strided& x, int64_t outer, int64_t inner, int64_t row) {
  return outer * x.outer + inner * x.inner + row * x.row;
}

template <class T>
ATTNCHECK_DEVICE T* address(const Array& array, int64_t index, int count = 1) {
  check_bounds("global", index, count, array.size);
  return reinterpret_cast<T*>(array.data) + index;
}

ATTNCHECK_DEVICE bool load_flag(const Array& array, int64_t index) {
  return *address<uint8_t>(array, index) != 0;
}

ATTNCHECK_DEVICE int64_t load_index(const Array& array, int64_t index) {
  return array.dtype == DType::i32 ? *address<int32_t>(array, index)
                                   : *address<int64_t>(array, index);
}

ATTNCHECK_DEVICE float load(const Array& array, int64_t index) {
  if (array.dtype == DType::f32) {
    return *address<float>(array, index);
  }
  const uint16_t bits = *address<uint16_t>(array, index);
  return array.dtype == DType::f16 ? widen<DType::f16>(bits) : widen<DType::bf16>(bits);
}

ATTNCHECK_DEVICE void store(const Array& array, int64_t index, float value) {
  if (array.dtype == DType::f32) {
    *address<float>(array, index) = value;
  } else {
    *address<uint16_t>(array, index) = static_cast<uint16_t>(
        array.dtype == DType::f16 ? pack<DType::f16>(value, 0) : pack<DType::bf16>(value, 0));
  }
}

template <DType kType>
ATTNCHECK_DEVICE Octet widen_octet(const Words words) {
  Octet octet;
  ATTNCHECK_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    octet.at[i] = widen<kType>(static_cast<uint16_t>(words.at[i / 2] >> (i % 2 * 16)));
  }
  return octet;
}

template <DType kType>
ATTNCHECK_DEVICE Words pack_octet(const Octet& octet) {
  const float(&x)[kOctet] = octet.at;
  return {{pack<kType>(x[0], x[1]), pack<kType>(x[2], x[3]), pack<kType>(x[4], x[5]),
           pack<kType>(x[6], x[7])}};
}

ATTNCHECK_DEVICE Octet read_floats(float* from) {
  const Floats low = view_as<Floats>(from);
  const Floats high = view_as<Floats>(from + 4);
  return {
      {low.at[0], low.at[1], low.at[2], low.at[3], high.at[0], high.at[1], high.at[2], high.at[3]}};
}

ATTNCHECK_DEVICE void write_floats(float* to, const Octet& octet) {
  const float(&x)[kOctet] = octet.at;
  view_as<Floats>(to) = {{x[0], x[1], x[2], x[3]}};
  view_as<Floats>(to + 4) = {{x[4], x[5], x[6], x[7]}};
}

ATTNCHECK_DEVICE bool is_whole_octet(const Array& array, int64_t index, int count) {
  return count == kOctet && is_aligned(array.data + index * (array.dtype == DType::f32 ? 4 : 2));
}

// A whole octet as it lies in memory. Only f32 uses the second half.
struct StoredOctet {
  Words first;
  Words second;
};

ATTNCHECK_DEVICE StoredOctet fetch_octet(const Array& array, int64_t index) {
  const bool wide = array.dtype == DType::f32;
  check_bounds("global", index, kOctet, array.size);
  std::byte* start = array.data + index * (wide ? 4 : 2);
  return {view_as<Words>(start), wide ? view_as<Words>(start + sizeof(Words)) : Words{}};
}

ATTNCHECK_DEVICE Octet decode(DType dtype, const StoredOctet& stored) {
  if (dtype == DType::f32) {
    Octet octet;
    memcpy(&octet, &stored, sizeof octet);
    return octet;
  }
  return dtype == DType::f16 ? widen_octet<DType::f16>(stored.first)
                             : widen_octet<DType::bf16>(stored.first);
}

// `count` elements, then zeros.
ATTNCHECK_DEVICE Octet load_octet(const Array& array, int64_t index, int count) {
  if (is_whole_octet(array, index, count)) {
    return decode(array.dtype, fetch_octet(array, index));
  }
  Octet octet;
  ATTNCHECK_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    octet.at[i] = i < count ? load(array, index + i) : 0;
  }
  return octet;
}

ATTNCHECK_DEVICE void store_octet(const Array& array, int64_t index, int count,
                                  const Octet& octet) {
  if (!is_whole_octet(array, index, count)) {
    ATTNCHECK_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      if (i < count) {
        store(array, index + i, octet.at[i]);
      }
    }
  } else if (array.dtype == DType::f32) {
    write_floats(address<float>(array, index, kOctet), octet);
  } else {
    view_as<Words>(address<uint16_t>(array, index, kOctet)) =
        array.dtype == DType::f16 ? pack_octet<DType::f16>(octet) : pack_octet<DType::bf16>(octet);
  }
}

// Replaces each element by change(place, element).
template <class Change>
ATTNCHECK_DEVICE void update(Octet& octet, Change change) {
  ATTNCHECK_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    octet.at[i] = change(i, octet.at[i]);
  }
}

// Does nothing if the array is absent.
ATTNCHECK_DEVICE void add_from(Octet& octet, const Array& array, int64_t index, int count) {
  if (exists(array)) {
    const Octet addend = load_octet(array, index, count);
    update(octet, [&](int i, float value) { return value + addend.at[i]; });
  }
}

ATTNCHECK_DEVICE bool is_present(const Presence& presence, int64_t outer, int64_t inner,
                                 int64_t cell) {
  return !exists(presence.valid) ||
         load_flag(presence.valid,
                   (outer % presence.outer * presence.length + cell) * presence.inner + inner);
}

// A matrix in shared memory. Its rows are kPitch elements apart.
template <class T, int kRows, int kPitch = 1>
class Shared {
 public:
  static constexpr int kBytes = kRows * kPitch * static_cast<int>(sizeof(T));

  ATTNCHECK_DEVICE explicit Shared(int offset)
      : cells_(reinterpret_cast<T*>(shared_memory(offset, kBytes))) {}

  ATTNCHECK_DEVICE T* at(int row, int column = 0, int count = 1) const {
    const int index = row * kPitch + column;
    check_bounds("shared", index, count, kBytes / static_cast<int>(sizeof(T)));
    return cells_ + index;
  }

 private:
  T* cells_;
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
