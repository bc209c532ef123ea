#include "selftest/faults/stored_codes.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace attncheck::faults {
namespace {

const uint8_t* unsigned_bytes(const Tensor& tensor) {
  return reinterpret_cast<const uint8_t*>(tensor.data());
}

// Whose descale it takes, or null.
const Tensor* believed_descale(const Problem& problem, const std::string& name, Misread misread) {
  if ((misread == Misread::query_descale_ignored && name == "q") ||
      (misread == Misread::value_descale_ignored && name == "v")) {
    return nullptr;
  }
  const bool exchanges = misread == Misread::descales_exchanged && name != "q";
  const bool borrows = exchanges || (misread == Misread::key_descale_for_values && name == "v");
  const Tensor* own = problem.find(name + "_descale");
  const Tensor* other = problem.find(name == "k" ? "v_descale" : "k_descale");
  return borrows && own != nullptr && other != nullptr && own->shape() == other->shape() ? other
                                                                                         : own;
}

}  // namespace

StoredCodes::StoredCodes(const Problem& problem, const std::string& name, Misread misread)
    : problem_(problem),
      name_(name),
      misread_(misread),
      type_(problem.stored_type(name)),
      channels_(problem.dim(name == "v" ? "Dv" : "D")),
      key_heads_(problem.dim("Hkv")),
      codes_(is_float(type_) ? problem.input(name).cast(DType::f32).contiguous()
                             : problem.input(name).contiguous()),
      descale_kind_(problem.params.word("descale")),
      descale_block_({1, 1, 1, channels_}) {
  if (const Tensor* scales = problem.find(name + "_block_scales")) {
    block_scales_ = scales->contiguous();
  }
  if (const Tensor* descale = believed_descale(problem, name, misread)) {
    descales_ = descale->values<float>();
    descale_shape_ = descale->shape();
  }
  if (descale_kind_ == "block") {
    descale_block_ = problem.params.integers("descale_block");
    descale_block_.resize(4, descale_block_[0]);
  }
}

void StoredCodes::read(const StoredRow& at, float* values) const {
  const int64_t row = (at.outer * codes_.dim(1) + at.head) * codes_.dim(2) + at.row;
  for (int64_t first = 0; first < channels_; first += descale_block_[3]) {
    const float factor = descale(at, first);
    for (int64_t c = first; c < std::min(first + descale_block_[3], channels_); ++c) {
      values[c] = element(row, c) * factor;
    }
  }
}

float StoredCodes::fp8(DType type, uint8_t byte) const {
  type = has(Misread::e5m2_taken_as_e4m3) && type == DType::e5m2 ? DType::e4m3 : type;
  const bool is_fnuz = type == DType::e4m3fnuz || type == DType::e5m2fnuz;
  const int bits = type == DType::e4m3 || type == DType::e4m3fnuz ? 3 : 2;
  const int exponent = (byte & 0x7f) >> bits;
  const int fraction = byte & ((1 << bits) - 1);
  const bool is_top = exponent == 0x7f >> bits;
  if (is_fnuz ? byte == 0x80
              : is_top && (bits == 2 || fraction == 7 || has(Misread::top_binade_is_special))) {
    return fraction == 0 && !is_fnuz ? (byte >= 0x80 ? -INFINITY : INFINITY) : NAN;
  }
  const int bias = (bits == 3 ? 7 : 15) + (is_fnuz && !has(Misread::fnuz_with_usual_bias) ? 1 : 0);
  int digits = fraction + (1 << bits);
  if (exponent == 0 && !(has(Misread::subnormal_codes_with_leading_one) && fraction != 0)) {
    digits = has(Misread::subnormal_codes_flushed) ? 0 : 2 * fraction;
  }
  const float unit = std::bit_cast<float>((exponent - bias - bits + 127) << 23);
  return static_cast<float>(byte >= 0x80 ? -digits : digits) * unit;
}

float StoredCodes::ggml_element(const uint8_t* row, int64_t channel) const {
  const int64_t bytes = type_ == DType::q8_0 ? 34 : 18;
  const uint8_t* block = row + channel / 32 * bytes;
  const uint8_t* header = has(Misread::scale_of_first_block) ? row : block;
  float scale = from_f16_bits(header[0] + 256 * header[1]);
  scale = has(Misread::subnormal_block_scales_flushed) && std::abs(scale) < 0x1p-14F ? 0 : scale;
  const int64_t j = channel % 32;
  if (type_ == DType::q8_0) {
    return scale * static_cast<float>(static_cast<int8_t>(block[2 + j]));
  }
  const bool pairs = has(Misread::q4_neighbours_in_a_byte);
  const int nibble = block[2 + (pairs ? j / 2 : j % 16)] >> 4 * (pairs ? j % 2 : j / 16) & 15;
  const int code = (has(Misread::q4_twos_complement) ? nibble ^ 8 : nibble) - 8;
  return (has(Misread::q4_scale_without_sign) ? std::abs(scale) : scale) * static_cast<float>(code);
}

float StoredCodes::fp4_element(const uint8_t* row, const uint8_t* scales, int64_t channel) const {
  const float sizes[] = {0, has(Misread::fp4_half_taken_as_zero) ? 0 : 0.5F, 1, 1.5F, 2, 3, 4, 6};
  const int64_t half = (channel + (has(Misread::fp4_halves_exchanged) ? 1 : 0)) % 2;
  const int nibble = row[channel / 2] >> 4 * half & 15;
  const float code = nibble < 8 ? sizes[nibble] : -sizes[nibble - 8];
  const int64_t block = type_ == DType::mxfp4 || has(Misread::nvfp4_blocks_of_32) ? 32 : 16;
  const uint8_t byte = scales[has(Misread::scale_of_first_block) ? 0 : channel / block];
  if (type_ == DType::nvfp4) {
    return code * fp8(DType::e4m3, byte);
  }
  return byte == 255 ? NAN : std::ldexp(code, byte - (has(Misread::mxfp4_bias_off) ? 128 : 127));
}

float StoredCodes::element(int64_t row, int64_t channel) const {
  if (is_float(type_)) {
    return reinterpret_cast<const float*>(codes_.data())[row * channels_ + channel];
  }
  const uint8_t* bytes = unsigned_bytes(codes_) + row * codes_.dim(3);
  if (type_ == DType::q8_0 || type_ == DType::q4_0) {
    return ggml_element(bytes, channel);
  }
  if (type_ == DType::mxfp4 || type_ == DType::nvfp4) {
    return fp4_element(bytes, unsigned_bytes(block_scales_) + row * block_scales_.dim(3), channel);
  }
  if (type_ != DType::i8) {
    return fp8(type_, bytes[channel]);
  }
  return static_cast<float>(
      bytes[channel] < 128 || has(Misread::int8_unsigned) ? bytes[channel] : bytes[channel] - 256);
}

int64_t StoredCodes::descale_entry(const StoredRow& at, int64_t channel) const {
  if (descale_kind_ == "tensor" || has(Misread::first_entry_for_all)) {
    return 0;
  }
  const Shape& shape = descale_shape_;
  if (descale_kind_ == "head") {
    const int64_t n = has(Misread::descale_of_first_sequence) ? 0 : at.sequence;
    const int64_t group = has(Misread::descale_by_query_head) ? 1 : codes_.dim(1) / key_heads_;
    const int64_t head = has(Misread::descale_of_first_head) ? 0 : at.head / group;
    return has(Misread::descale_heads_before_sequences) ? head * shape[0] + n : n * shape[1] + head;
  }
  const bool is_pool = problem_.is_presented && name_ != "q";
  Shape index = {at.outer, at.head, at.row, channel};
  index[0] = is_pool && has(Misread::descale_by_logical_page) ? at.logical_page : index[0];
  index[2] = is_pool && has(Misread::descale_of_page_start) ? 0 : index[2];
  index[2] -= has(Misread::descale_of_tile_start) ? index[2] % 16 : 0;
  index[3] = has(Misread::descale_of_first_channels) ? 0 : index[3];
  int64_t entry = 0;
  for (int axis = 0; axis < 4; ++axis) {
    const int64_t size = axis == 3 ? channels_ : codes_.dim(axis);
    const int64_t last_whole = std::max<int64_t>(size / descale_block_[axis] - 1, 0);
    const int64_t own = index[axis] / descale_block_[axis];
    entry = entry * shape[axis] +
            (has(Misread::partial_block_joins_previous) ? std::min(own, last_whole) : own);
  }
  return entry;
}

float StoredCodes::descale(const StoredRow& at, int64_t channel) const {
  if (descales_.empty()) {
    return 1;
  }
  // Where a real kernel would read past the tensor, this one wraps around in it.
  const float factor = descales_[descale_entry(at, channel) % descales_.size()];
  if (has(name_ == "k" ? Misread::key_descale_off : Misread::value_descale_off) && name_ != "q") {
    return factor * 1.02F;
  }
  if (has(Misread::descale_in_bf16)) {
    return nearest_in(DType::bf16, factor);
  }
  return has(Misread::descale_divides) ? 1 / factor : factor;
}

}  // namespace attncheck::faults
