#include "optimized/simd/rows.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

#include "core/memory.h"

namespace attncheck::simd {
namespace {

// Conversions that also transpose or gather go through a piece of this many columns on the stack.
constexpr int64_t kPiece = 64;

template <class Element>
void gather(const std::byte* from, int64_t step, int64_t count, std::byte* to) {
  constexpr int64_t kSize = sizeof(Element);
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * kSize, from + i * step * kSize, kSize);
  }
}

void read_spaced_row(const Rows& row, float* to) {
  alignas(double) std::byte piece[kPiece * sizeof(double)];
  for (int64_t first = 0; first < row.width; first += kPiece) {
    const Rows part = row.columns(first, std::min(kPiece, row.width - first));
    if (row.dtype == DType::f64) {
      gather<double>(part.data, part.step, part.width, piece);
    } else if (row.dtype == DType::f32) {
      gather<float>(part.data, part.step, part.width, piece);
    } else {
      gather<uint16_t>(part.data, part.step, part.width, piece);
    }
    widen(row.dtype, piece, part.width, to + first);
  }
}

// Calls `visit(part, row, column, piece)` on parts of `rows` that fit in `piece`.
template <class Visitor>
void for_each_piece(const Rows& rows, const Visitor& visit) {
  alignas(kLanes * sizeof(float)) float piece[kLanes * kPiece];
  for (int64_t row = 0; row < rows.count; row += kLanes) {
    const Rows band = rows.slice(row, std::min(kLanes, rows.count - row));
    for (int64_t column = 0; column < rows.width; column += kPiece) {
      visit(band.columns(column, std::min(kPiece, rows.width - column)), row, column,
            Target{piece, kPiece});
    }
  }
}

}  // namespace

Buffer::Buffer(int64_t rows, int64_t columns, float fill) : Buffer(uninitialized(rows, columns)) {
  std::fill_n(data(), rows * stride_, fill);
}

Buffer Buffer::uninitialized(int64_t rows, int64_t columns) {
  Buffer buffer;
  buffer.stride_ = padded(columns);
  const int64_t bytes = std::max<int64_t>(rows * buffer.stride_, 1) * int64_t{sizeof(float)};
  // Whole huge pages, since the small ones at the ends would take most of the page faults.
  constexpr int64_t kHugePage = int64_t{1} << 21;
  constexpr int64_t kCacheLine = 64;
  const int64_t unit = bytes >= kHugePage ? kHugePage : kCacheLine;
  const int64_t size = blocks_of(unit, bytes) * unit;
  buffer.data_.reset(static_cast<float*>(std::aligned_alloc(unit, size)));
  if (!buffer.data_) {
    throw std::bad_alloc();
  }
  prefer_huge_pages(buffer.data(), size);
  return buffer;
}

void Buffer::Release::operator()(float* data) const {
  std::free(data);
}

Rows Rows::of(const Tensor& tensor) {
  const Shape& strides = tensor.strides();
  const bool matrix = tensor.rank() > 1;
  return {.data = tensor.data(),
          .dtype = tensor.dtype(),
          .count = matrix ? tensor.dim(-2) : 1,
          .width = tensor.dim(-1),
          .stride = matrix ? strides[strides.size() - 2] : 0,
          .step = tensor.dim(-1) > 1 ? strides.back() : 1};
}

Rows Rows::of(Target tile, int64_t count, int64_t width) {
  return {reinterpret_cast<std::byte*>(tile.data), DType::f32, count, width, tile.stride};
}

Rows Rows::moved(int64_t elements) const {
  Rows view = *this;
  view.data += elements * byte_size(dtype);
  return view;
}

Rows Rows::slice(int64_t first, int64_t rows) const {
  Rows view = moved(first * stride);
  view.count = rows;
  return view;
}

Rows Rows::columns(int64_t first, int64_t columns) const {
  Rows view = moved(first * step);
  view.width = columns;
  return view;
}

Upcoming Rows::upcoming(int64_t first, int64_t rows) const {
  if (first >= count || step != 1 || stride != width) {
    return {};
  }
  return {slice(first, rows).data, std::min(rows, count - first) * width * byte_size(dtype)};
}

void Rows::read(Target to) const {
  if (step != 1 && stride == 1) {
    transposed().read_transposed(to);
  } else if (step != 1) {
    for (int64_t row = 0; row < count; ++row) {
      read_spaced_row(slice(row, 1), to[row]);
    }
  } else if (stride == width && to.stride == width && count > 0) {
    widen(dtype, data, count * width, to.data);
  } else {
    const int64_t row_bytes = stride * byte_size(dtype);
    for (int64_t row = 0; row < count; ++row) {
      widen(dtype, data + row * row_bytes, width, to[row]);
    }
  }
}

void Rows::read_transposed(Target to) const {
  if (step != 1 && stride == 1) {
    transposed().read(to);
  } else if (step == 1 && dtype == DType::f32) {
    transpose(in_place(), count, width, to);
  } else {
    for_each_piece(*this, [&](const Rows& part, int64_t row, int64_t column, Target piece) {
      part.read(piece);
      transpose(piece, part.count, part.width, to.from(column, row));
    });
  }
}

void Rows::read_pairs(Target to) const {
  for (int64_t row = 0; row < count; ++row) {
    const std::byte* from = data + row * stride * int64_t{sizeof(uint16_t)};
    if (step == 1) {
      std::memcpy(to[row], from, width * sizeof(uint16_t));
    } else {
      gather<uint16_t>(from, step, width, reinterpret_cast<std::byte*>(to[row]));
    }
  }
}

bool Rows::is_padded_floats() const {
  return dtype == DType::f32 && step == 1 && width % kLanes == 0;
}

Source Rows::floats(Target spare) const {
  if (is_padded_floats()) {
    return in_place();
  }
  read(spare);
  return spare;
}

void Rows::write(Source from) const {
  const int64_t row_bytes = stride * byte_size(dtype);
  for (int64_t row = 0; row < count; ++row) {
    narrow(from[row], width, dtype, data + row * row_bytes);
  }
}

void Rows::write_transposed(Source from) const {
  if (dtype == DType::f32) {
    transpose(from, width, count, in_place());
    return;
  }
  for_each_piece(*this, [&](const Rows& part, int64_t row, int64_t column, Target piece) {
    transpose(from.from(column, row), part.width, part.count, piece);
    part.write(piece);
  });
}

Heads Heads::of(const Tensor& tensor) {
  // An empty tensor's strides may point outside its memory.
  if (tensor.size() == 0) {
    return {Rows::of(tensor)};
  }
  return {Rows::of(tensor), tensor.strides()[0], tensor.strides()[1]};
}

Heads Heads::stacked(Target buffer, int64_t heads, int64_t length, int64_t width) {
  const int64_t head_stride = length * buffer.stride;
  return {Rows::of(buffer, length, width), heads * head_stride, head_stride};
}

Tensor flattened(const Tensor& tensor) {
  return tensor.reshape({tensor.size() / tensor.dim(-1), tensor.dim(-1)});
}

}  // namespace attncheck::simd
