// The kernels in this folder are compiled twice: by nvcc, and by the host's compiler against the
// shim. Each is an overload of run(operation, block), for blocks of kBlockThreads.
#pragma once

#ifdef __CUDACC__
#include "reference/gpu/kernels/on_gpu.cuh"
#else
#include "reference/gpu/kernels/on_host.h"
#endif

#include <algorithm>
#include <cmath>
#include <cstring>

namespace attncheck::reference::gpu::ATTNCHECK_ORACLE_TARGET {

ATTNCHECK_IN_KERNEL int64_t thread_in_grid(int64_t block) {
  return block * kBlockThreads + thread_in_block();
}

ATTNCHECK_IN_KERNEL int64_t warp_in_grid(int64_t block) {
  return thread_in_grid(block) / kWarp;
}

ATTNCHECK_IN_KERNEL int lane_in_warp() {
  return thread_in_block() % kWarp;
}

// Takes the fastest-running coordinate off a row-major position.
ATTNCHECK_IN_KERNEL int64_t take_coordinate(int64_t& position, int64_t size) {
  const int64_t coordinate = position % size;
  position /= size;
  return coordinate;
}

struct Total {
  double value = 0;

  ATTNCHECK_IN_KERNEL void merge(const Total& other) { value += other.value; }
};

// As in RangeWatch, sizes that are not finite do not count.
struct Largest {
  double value = 0;

  ATTNCHECK_IN_KERNEL void note(double size) {
    value = size > value && size < INFINITY ? size : value;
  }
  ATTNCHECK_IN_KERNEL void merge(const Largest& other) { note(other.value); }
};

ATTNCHECK_IN_KERNEL void note_size(double& largest, double size) {
  if (size < INFINITY) {
    raise_atomically(largest, size);
  }
}

template <class To, class From>
ATTNCHECK_IN_KERNEL To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

ATTNCHECK_IN_KERNEL float widen_f16(uint32_t bits) {
  const uint32_t exponent = bits >> 10 & 0x1f;
  const uint32_t fraction = bits & 0x3ff;
  const uint32_t wide_exponent = exponent == 0x1f ? 0xff : exponent + (127 - 15);
  const float size = exponent == 0 ? static_cast<float>(fraction) * 0x1p-24F
                                   : bits_as<float>(wide_exponent << 23 | fraction << 13);
  return bits >> 15 != 0 ? -size : size;
}

template <class Stored>
ATTNCHECK_IN_KERNEL Stored stored_at(const Elements& tensor, int64_t offset) {
  const int64_t byte = tensor.first_byte + offset * static_cast<int64_t>(sizeof(Stored));
  return *reinterpret_cast<const Stored*>(&tensor.memory[byte]);
}

ATTNCHECK_IN_KERNEL double read(const Elements& tensor, int64_t offset) {
  switch (tensor.dtype) {
    case DType::bf16:
      return bits_as<float>(uint32_t{stored_at<uint16_t>(tensor, offset)} << 16);
    case DType::f16:
      return widen_f16(stored_at<uint16_t>(tensor, offset));
    case DType::f32:
      return stored_at<float>(tensor, offset);
    case DType::f64:
      return stored_at<double>(tensor, offset);
    default:
      return stored_at<uint8_t>(tensor, offset);
  }
}

// One row of a tensor.
struct Line {
  const Elements& tensor;
  int64_t offset;

  ATTNCHECK_IN_KERNEL double operator[](int64_t column) const {
    return read(tensor, offset + column * tensor.axes.strides[3]);
  }
};

ATTNCHECK_IN_KERNEL Line line_of(const Elements& tensor, int64_t b, int64_t h, int64_t row) {
  return {tensor, tensor.axes.offset(b, h, row, 0)};
}

// Heads are counted through the batch items.
ATTNCHECK_IN_KERNEL Line line_of(const Elements& tensor, int64_t head, int64_t row) {
  return line_of(tensor, head / tensor.axes.shape[1], head % tensor.axes.shape[1], row);
}

// One of a pass's rows.
struct Row {
  ATTNCHECK_IN_KERNEL Row(const Pass& pass, int64_t index) : slot(index / pass.rows) {
    const Head& head = pass.heads[slot];
    const int64_t in_head = pass.first_row + index % pass.rows;
    b = head.b;
    h = head.first_query_head + in_head / pass.length;
    i = in_head % pass.length;
    query = pass.queries[b * pass.length + i];
    swept = pass.swept[b * pass.tiles_per_head + in_head / kTile];
  }

  ATTNCHECK_IN_KERNEL bool sees(const Masking& masking, int64_t key) const {
    return key >= query.band.begin && key < query.band.end &&
           (!masking.mask.exists() || line_of(masking.mask, b, h, i)[key] != 0) &&
           (!masking.bias.exists() || line_of(masking.bias, b, h, i)[key] != -INFINITY);
  }

  ATTNCHECK_IN_KERNEL double sink(const Masking& masking) const {
    return masking.sinks.exists() ? line_of(masking.sinks, 0, 0, 0)[h] : -INFINITY;
  }

  int64_t slot;  // of its key head in the pass
  int64_t b;
  int64_t h;
  int64_t i;
  Query query;
  KeyRange swept;
};

// The gap between a type's values around `value`.
ATTNCHECK_IN_KERNEL double step_at(const ValueSteps& steps, double value) {
  constexpr uint64_t kExponentBits = uint64_t{0x7ff} << 52;
  return steps.in_binade(bits_as<double>(bits_as<uint64_t>(value) & kExponentBits));
}

ATTNCHECK_IN_KERNEL double nearest_in(const ValueSteps& steps, double value) {
  const double step = step_at(steps, value);
  const double nearest = std::rint(value / step) * step;
  return std::abs(nearest) > steps.largest_value ? nearest * INFINITY : nearest;
}

// With the output's own rounding.
ATTNCHECK_IN_KERNEL ElementAnswer completed(ElementAnswer answer, const Output& output,
                                            Findings& findings) {
  if (std::isfinite(answer.value)) {
    const double step = step_at(output.steps, answer.value);
    note_size(findings.outputs[output.number], add_own_rounding(output.format, step, answer));
  }
  return answer;
}

}  // namespace attncheck::reference::gpu::ATTNCHECK_ORACLE_TARGET
