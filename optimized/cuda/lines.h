// Contraction along a lattice's lines. They are reached through strides, so no axis is ever moved.
#pragma once

#include <numeric>

#include "optimized/cuda/variants.h"

namespace attncheck::cuda {

inline int64_t product(const Shape& shape, int64_t first, int64_t end) {
  return std::accumulate(shape.begin() + first, shape.begin() + end, int64_t{1},
                         std::multiplies<>());
}

// The lines along one axis, with x seen as [outer, length, inner, channels].
struct Lines {
  int64_t items;  // batch items times time steps
  int64_t outer;  // includes the items
  int64_t length;
  int64_t inner;
  int64_t channels;
  Presence presence;

  Lines(const Call& call, int64_t axis) {
    const Shape& shape = call.inputs["x"].shape;
    const int64_t leading = call.params.flag("time") ? 2 : 1;
    const int64_t place = leading + axis;
    items = product(shape, 0, leading);
    outer = product(shape, 0, place);
    length = shape[place];
    inner = product(shape, place + 1, std::ssize(shape) - 1);
    channels = shape.back();
    presence = {call.inputs.array("valid"), product(shape, leading, place), length, inner};
  }

  bool sparse() const { return presence.valid.data != nullptr; }

  Strided of(const Array& x) const {
    return {x, length * inner * channels, channels, inner * channels};
  }

  Strided one_matrix_each(const Array& matrices) const {
    return as_grid(matrices, inner, length, length);
  }

  // Leaves the scores as they are, until told otherwise.
  Gate gate(const Strided& scores) const {
    return {
        .scores = scores, .presence = presence, .outer = outer, .inner = inner, .length = length};
  }
};

// `repeat` outer indices in a row share a kernel. `divisors` goes with a sparse lattice.
inline void contract(const Steps& steps, const Lines& lines, const Strided& kernel, int64_t repeat,
                     const Array& divisors, const Array& x, const Array& out) {
  Product sums{.a = kernel,
               .b = lines.of(x),
               .out = lines.of(out),
               .divisors = divisors,
               .presence = lines.presence,
               .outer = lines.outer,
               .inner = lines.inner,
               .rows = lines.length,
               .columns = lines.channels,
               .depth = lines.length,
               .a_repeat = repeat,
               .b_sum = Sum::over_rows,
               .operand = steps.operand()};
  if (kernel.inner == 0 && !lines.sparse()) {
    // Lines that lie side by side and share a kernel make one wide matrix.
    sums.columns *= lines.inner;
    sums.inner = 1;
  }
  steps.launch(sums);
}

inline DeviceTensor divisor_room(const Steps& steps, const Lines& lines) {
  return steps.f32_room({lines.sparse() ? lines.outer : 0, lines.inner, lines.length});
}

}  // namespace attncheck::cuda
