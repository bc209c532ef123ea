// How each stored type lays out one row of channels.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "core/params.h"
#include "core/stored/codes.h"
#include "core/tensor.h"

namespace attncheck {

// A tensor [..., channels] as plain numbers. An element is its code times its block's scale.
struct Codes {
  Tensor codes;         // f32 or f64
  Tensor block_scales;  // f32 [..., blocks], if the format has blocks
};

// The same as a kernel gets it.
struct StoredRows {
  Tensor bytes;
  std::optional<Tensor> block_scales;  // if they are a tensor of their own
};

struct StoredFormat {
  DType type;
  const CodeGrid* grid = nullptr;  // null for a type of 16 bits or more
  int64_t block = 0;               // the channels that share a block scale, or 0 for no such scales
  int64_t block_bytes = 0;
  // The type of the tensor of block scales. Without one, each block starts with its scale in f16.
  std::optional<DType> scales_apart = {};

  // A row holds a multiple of this many channels.
  int64_t unit() const { return std::max<int64_t>(block, 1); }
  // Of the tensor that holds the rows.
  DType element() const { return block > 0 ? DType::u8 : type; }
  int64_t blocks_in(int64_t channels) const { return channels / block; }
  int64_t width_for(int64_t channels) const;
  // Nothing if no row has that width.
  std::optional<int64_t> channels_in(int64_t width) const;

  double nearest_code(double x) const;
  double nearest_block_scale(double x) const;
  // The block scale that the usual quantizer gives to these values.
  double fitted_block_scale(std::span<const double> values) const;

  StoredRows pack(const Codes& rows) const;
  Codes unpack(const StoredRows& rows) const;
};

const StoredFormat& stored_format(DType type);

// unit() for an input of a case with these parameters.
int64_t row_unit(std::string_view input, const Params& params);

}  // namespace attncheck
