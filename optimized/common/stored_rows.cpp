#include "optimized/common/stored_rows.h"

#include <algorithm>
#include <cmath>

namespace attncheck {
namespace {

constexpr int64_t kGgmlBlock = 32;

// `bias` is that of the exponent field.
double small_float(int bits, int exponent_bits, int fraction_bits, int bias) {
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const int exponent = bits >> fraction_bits & ((1 << exponent_bits) - 1);
  const int digits = exponent == 0 ? 2 * fraction : fraction | 1 << fraction_bits;
  const double size =
      static_cast<double>(int64_t{digits} << exponent) / (1 << (bias + fraction_bits));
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

bool has_half_bytes(DType type) {
  return type == DType::mxfp4 || type == DType::nvfp4;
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
  for (int code = 0; code < std::ssize(code_values_) && !is_float(type_); ++code) {
    code_values_[code] = static_cast<float>(has_half_bytes(type_) ? small_float(code & 15, 2, 1, 1)
                                                                  : one_byte_code(type_, code));
  }
}

StoredRowReader::Row::Row(const Tensor& tensor, int64_t outer, int64_t head, int64_t row)
    : step(tensor.strides()[3]) {
  const Shape& strides = tensor.strides();
  const int64_t offset = outer * strides[0] + head * strides[1] + row * strides[2];
  first = tensor.data() + offset * byte_size(tensor.dtype());
}

void StoredRowReader::read(int64_t sequence, int64_t outer, int64_t head, int64_t row,
                           double* values) const {
  read_codes(Row(codes_, outer, head, row), values);
  if (block_scales_ != nullptr) {
    apply_block_scales(Row(*block_scales_, outer, head, row), values);
  }
  if (descale_ != nullptr) {
    apply_descale(sequence, {outer, head, row}, values);
  }
}

void StoredRowReader::read_codes(const Row& row, double* values) const {
  if (is_float(type_)) {
    Tensor(codes_.dtype(), {codes_.dim(3)}, {row.step}, row.first, nullptr).read_into(values);
  } else if (type_ == DType::q8_0 || type_ == DType::q4_0) {
    read_ggml_blocks(row, values);
  } else if (has_half_bytes(type_)) {
    for (int64_t channel = 0; channel < channels_; ++channel) {
      values[channel] = code_values_[row.byte_at(channel / 2) >> (channel % 2 * 4)];
    }
  } else {
    for (int64_t channel = 0; channel < channels_; ++channel) {
      values[channel] = code_values_[row.byte_at(channel)];
    }
  }
}

void StoredRowReader::read_ggml_blocks(const Row& row, double* values) const {
  const int64_t block_bytes = 2 + (type_ == DType::q8_0 ? kGgmlBlock : kGgmlBlock / 2);
  for (int64_t first = 0; first < channels_; first += kGgmlBlock) {
    const int64_t start = first / kGgmlBlock * block_bytes;
    const double scale = from_f16_bits(row.byte_at(start) | row.byte_at(start + 1) << 8);
    for (int64_t j = 0; j < std::min(kGgmlBlock, channels_ - first); ++j) {
      if (type_ == DType::q8_0) {
        values[first + j] = scale * static_cast<int8_t>(row.byte_at(start + 2 + j));
      } else {
        const uint8_t pair = row.byte_at(start + 2 + j % 16);
        values[first + j] = scale * ((j < 16 ? pair & 15 : pair >> 4) - 8);
      }
    }
  }
}

void StoredRowReader::apply_block_scales(const Row& scales, double* values) const {
  const int64_t block = type_ == DType::mxfp4 ? 32 : 16;
  for (int64_t first = 0; first < channels_; first += block) {
    const uint8_t byte = scales.byte_at(first / block);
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
