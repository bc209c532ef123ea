// Reading the inputs, and bringing them into the forms that the products take.
#pragma once

#include "core/hash.h"
#include "reference/gpu/kernels/common.h"

namespace attncheck::reference::gpu::ATTNCHECK_ORACLE_TARGET {

ATTNCHECK_IN_KERNEL void run(const Survey& survey, int64_t block) {
  const Axes& axes = survey.tensor.axes;
  int64_t head = warp_in_grid(block);
  const int64_t first = take_coordinate(head, survey.runs()) * Survey::kRowsPerWarp;
  if (head >= axes.heads()) {
    return;
  }
  const int64_t rows = survey.rows.exists() ? survey.rows[head / axes.shape[1]] : axes.rows();
  double largest = 0;
  double least = INFINITY;
  for (int64_t row = first; row < std::min(first + Survey::kRowsPerWarp, rows); ++row) {
    const Line line = line_of(survey.tensor, head, row);
    for (int64_t c = lane_in_warp(); c < axes.width(); c += kWarp) {
      const double size = std::abs(line[c]);
      largest = larger_or_nan(largest, size);
      least = size > 0 && size < least ? size : least;
    }
  }
  raise_atomically(survey.extents[head].largest, largest);
  raise_atomically(survey.extents[head].faintest, 1 / least);
}

ATTNCHECK_IN_KERNEL void run(const HashRows& rows, int64_t block) {
  const int64_t index = thread_in_grid(block);
  if (index >= rows.hashes.size) {
    return;
  }
  const Axes& axes = rows.tensor.axes;
  const Line line = line_of(rows.tensor, index / axes.rows(), index % axes.rows());
  uint64_t hash = 0;
  for (int64_t c = 0; c < axes.width(); ++c) {
    hash = mix(hash, bits_as<uint64_t>(line[c]));
  }
  rows.hashes[index] = hash;
}

ATTNCHECK_IN_KERNEL void pack_line(const Pack& pack, int64_t index, const Line& line) {
  const int64_t width = pack.from.axes.width();
  Total sizes;
  for (int64_t c = lane_in_warp(); c < width; c += kWarp) {
    const double value = pack.factor * line[c];
    pack.to.values.set(index * width + c, value);
    pack.to.sizes.set(index * width + c, std::abs(value));
    pack.to.squares.set(index * width + c, square(value));
    sizes.value += std::abs(value);
  }
  if (pack.row_sizes.exists()) {
    sizes = merged_over_warp(sizes);
    if (lane_in_warp() == 0) {
      pack.row_sizes[index] = sizes.value;
    }
  }
}

ATTNCHECK_IN_KERNEL void run(const Pack& pack, int64_t block) {
  const int64_t index = warp_in_grid(block);
  if (index >= pack.rows()) {
    return;
  }
  if (pack.by == By::query) {
    const Row row(pack.pass, index);
    pack_line(pack, index, line_of(pack.from, row.b, row.h, row.i));
    return;
  }
  const Head& head = pack.pass.heads[index / pack.pass.keys];
  const int64_t key = index % pack.pass.keys;
  // Keys past kv_len may hold anything, and no tile sweeps them.
  if (key < head.keys) {
    pack_line(pack, index, line_of(pack.from, head.b, head.key_head, key));
  }
}

ATTNCHECK_IN_KERNEL void run(const MarkVisible& mark, int64_t block) {
  const int64_t index = thread_in_grid(block);
  if (index >= mark.pass.all_rows() * mark.pass.words()) {
    return;
  }
  const Row row(mark.pass, index / mark.pass.words());
  const Elements& bias = mark.masking.bias;
  const int64_t first = row.swept.begin + index % mark.pass.words() * kKeysPerWord;
  uint32_t word = 0;
  for (int bit = 0; bit < kKeysPerWord && first + bit < row.query.band.end; ++bit) {
    if (row.sees(mark.masking, first + bit)) {
      word |= 1U << bit;
      if (bias.exists() && std::isnan(line_of(bias, row.b, row.h, row.i)[first + bit])) {
        raise_atomically(mark.findings[0].nan_bias, 1);
      }
    }
  }
  mark.visible[index] = word;
}

ATTNCHECK_IN_KERNEL void run(const FindPeaks& find, int64_t block) {
  const int64_t index = thread_in_grid(block);
  int64_t slot = index;
  const int64_t c = take_coordinate(slot, find.channels);
  const int64_t first = take_coordinate(slot, find.words()) * kKeysPerWord;
  if (slot >= find.pass.heads.size) {
    return;
  }
  const int64_t end = std::min(first + kKeysPerWord, find.pass.heads[slot].keys);
  double peak = 0;
  for (int64_t key = first; key < end; ++key) {
    peak = std::max(peak, std::abs(find.values[(slot * find.pass.keys + key) * find.channels + c]));
  }
  find.peaks[index] = peak;
}

}  // namespace attncheck::reference::gpu::ATTNCHECK_ORACLE_TARGET
