#include "optimized/common/stored_rows.h"

#include <cmath>

namespace attncheck {
namespace {

constexpr int64_t kGgmlBlock = 32;

// `bias` is that of the exponent field.
double small_float(int bits, int exponent_bits, int fraction_bits, int bias) {
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const int exponent = bits >> fraction_bits & ((1 << exponent_bits) - 1);
  const int digits = exponent == 0 ? 2 * fraction : fraction | 1 << fraction_bits;
  const double size = std::ldexp(digits, exponent - bias - fraction_bits);
  return (bits >> (exponent_bits + fraction_bits) & 1) != 0 ? -size : size;
}

double one_byte_code(DType type, uint8_t byte) {
  switch (type) {
    case DType::e4m3:
      return (byte & 0x7f) == 0x7f ? NAN : small_float(byte, 4, 3, 7);
    case DType::e5m2:
      return from_f16_bits(byte << 8);
    case DType::e4m3fnuz:
      return byte == 0x80 ? NAN : small_float(byte, 4, 3, 8);
    case DType::e5m2fnuz:
      return byte == 0x80 ? NAN : small_float(byte, 5, 2, 16);
    default:
      return static_cast<int8_t>(byte);
  }
}

uint8_t byte_at(const Tensor& row, int64_t place) {
  return static_cast<uint8_t>(row.data()[place * row.strides()[0]]);
}

double ggml_value(DType type, const Tensor& row, int64_t channel) {
  const int64_t block_bytes = 2 + (type == DType::q8_0 ? kGgmlBlock : kGgmlBlock / 2);
  const int64_t start = channel / kGgmlBlock * block_bytes;
  const int64_t j = channel % kGgmlBlock;
  const double scale = from_f16_bits(byte_at(row, start) | byte_at(row, start + 1) << 8);
  if (type == DType::q8_0) {
    return scale * static_cast<int8_t>(byte_at(row, start + 2 + j));
  }
  const uint8_t pair = byte_at(row, start + 2 + j % 16);
  return scale * ((j < 16 ? pair & 15 : pair >> 4) - 8);
}

Tensor row_at(const Tensor& tensor, int64_t outer, int64_t head, int64_t row) {
  return tensor.select(0, outer).select(0, head).select(0, row);
}

}  // namespace

StoredRowReader::StoredRowReader(const Problem& stored, const std::string& name)
    : codes_(stored.input(name)),
      block_scales_(stored.find(name + "_block_scales")),
      descale_(stored.find(name + "_descale")),
      type_(stored.stored_type(name)),
      channels_(stored.dim(name == "v" ? "Dv" : "D")),
      heads_for_each_descale_(codes_.dim(1) / stored.dim("Hkv")),
      descale_kind_(stored.params.word("descale")),
      descale_block_({1, 1, 1, channels_}) {
  if (descale_kind_ == "block") {
    descale_block_ = stored.params.integers("descale_block");
    descale_block_.resize(4, descale_block_[0]);
  }
}

void StoredRowReader::read(int64_t sequence, int64_t outer, int64_t head, int64_t row,
                           double* values) const {
  read_codes(row_at(codes_, outer, head, row), values);
  if (block_scales_ != nullptr) {
    apply_block_scales(row_at(*block_scales_, outer, head, row), values);
  }
  if (descale_ != nullptr) {
    apply_descale(sequence, {outer, head, row}, values);
  }
}

void StoredRowReader::read_codes(const Tensor& row, double* values) const {
  if (is_float(type_)) {
    std::ranges::copy(row.values(), values);
    return;
  }
  for (int64_t channel = 0; channel < channels_; ++channel) {
    if (type_ == DType::q8_0 || type_ == DType::q4_0) {
      values[channel] = ggml_value(type_, row, channel);
    } else if (type_ == DType::mxfp4 || type_ == DType::nvfp4) {
      values[channel] = small_float(byte_at(row, channel / 2) >> (channel % 2 * 4) & 15, 2, 1, 1);
    } else {
      values[channel] = one_byte_code(type_, byte_at(row, channel));
    }
  }
}

void StoredRowReader::apply_block_scales(const Tensor& scales, double* values) const {
  const int64_t block = type_ == DType::mxfp4 ? 32 : 16;
  for (int64_t first = 0; first < channels_; first += block) {
    const uint8_t byte = byte_at(scales, first / block);
    const double power = byte == 0xff ? NAN : std::ldexp(1.0, byte - 127);
    const double scale = type_ == DType::mxfp4 ? power : one_byte_code(DType::e4m3, byte);
    for (int64_t channel = first; channel < first + block; ++channel) {
      values[channel] *= scale;
    }
  }
}

void StoredRowReader::apply_descale(int64_t sequence, const Shape& index, double* values) const {
  const Shape& block = descale_block_;
  for (int64_t first = 0; first < channels_; first += block[3]) {
    Shape entry(descale_->rank());
    if (descale_kind_ == "head") {
      entry = {sequence, index[1] / heads_for_each_descale_};
    } else if (descale_kind_ != "tensor") {
      entry = {index[0] / block[0], index[1] / block[1], index[2] / block[2], first / block[3]};
    }
    const auto descale = static_cast<float>(descale_->at(entry));
    for (int64_t channel = first; channel < std::min(first + block[3], channels_); ++channel) {
      values[channel] *= descale;
    }
  }
}

}  // namespace attncheck
