// Reads the rows of a quantized cache: e4m3, or q8_0 in an array of bytes.
#pragma once

#include "optimized/cuda/kernels/attention_rows.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

ATTNCHECK_DEVICE bool holds_codes(const Strided& x) {
  return x.array.dtype == DType::e4m3 || x.array.dtype == DType::u8;
}

// One key's row of k or v.
class CodedRow {
 public:
  ATTNCHECK_DEVICE CodedRow(const Attention& a, const AttentionBlock& block, const Strided& x,
                            const Descale& descale, int64_t key)
      : codes_(x.array), descale_(descale) {
    // With a single stride of 1, a row's offset is its index on that axis.
    const int64_t outer = block.row_of(a, Strided{.outer = 1}, key);
    const int64_t row = block.row_of(a, Strided{.row = 1}, key);
    start_ = offset_of(x, outer, block.kv_head, row);
    first_entry_ = descale.layout.first_entry(block.batch, outer, block.kv_head, row);
  }

  ATTNCHECK_DEVICE float at(int64_t channel) const {
    const float value = codes_.dtype == DType::e4m3 ? e4m3_at(channel) : q8_0_at(channel);
    if (!exists(descale_.array)) {
      return value;
    }
    return value * load(descale_.array, first_entry_ + descale_.layout.channel.offset(channel));
  }

  // `count` channels, then zeros.
  ATTNCHECK_DEVICE Octet octet_at(int64_t channel, int count) const {
    Octet octet{};
    update(octet, [&](int i, float) { return i < count ? at(channel + i) : 0; });
    return octet;
  }

 private:
  ATTNCHECK_DEVICE uint8_t byte_at(int64_t place) const {
    return *address<uint8_t>(codes_, start_ + place);
  }

  // The f16 with the same exponent and fraction is 2^8 times smaller, also where it is subnormal.
  ATTNCHECK_DEVICE float e4m3_at(int64_t channel) const {
    const int byte = byte_at(channel);
    const auto bits = static_cast<uint16_t>((byte & 0x80) << 8 | (byte & 0x7f) << 7);
    return (byte & 0x7f) == 0x7f ? NAN : widen<DType::f16>(bits) * 256;
  }

  // A block is an f16 scale and 32 codes.
  ATTNCHECK_DEVICE float q8_0_at(int64_t channel) const {
    const int64_t block = channel / 32 * 34;
    const auto scale = static_cast<uint16_t>(byte_at(block) | byte_at(block + 1) << 8);
    const auto code = static_cast<int8_t>(byte_at(block + 2 + channel % 32));
    return widen<DType::f16>(scale) * static_cast<float>(code);
  }

  const Array& codes_;
  const Descale& descale_;
  int64_t start_;
  int64_t first_entry_;
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
