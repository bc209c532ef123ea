#include "core/stored/formats.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/contract.h"
#include "core/stored/names.h"
#include "core/vector_loops.h"

namespace attncheck {
namespace {

// ggml's blocks start with an f16.
constexpr int64_t kScaleBytes = 2;
// An e8m0 scale is 2^(byte − 127), and its last byte is NaN.
constexpr int kE8m0Bias = 127;
constexpr int kE8m0Nan = 255;

Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

uint8_t* bytes_of(const Tensor& tensor) {
  return reinterpret_cast<uint8_t*>(tensor.data());
}

// q4_0 has channel j in the low half of byte j, and channel j + 16 in the high half.
void pack_ggml_block(DType type, const float* codes, float scale, uint8_t* block) {
  const uint16_t half = to_f16_bits(scale);
  std::memcpy(block, &half, kScaleBytes);
  uint8_t* bytes = block + kScaleBytes;
  for (int j = 0; j < 32 && type == DType::q8_0; ++j) {
    bytes[j] = static_cast<uint8_t>(static_cast<int>(codes[j]));
  }
  for (int j = 0; j < 16 && type == DType::q4_0; ++j) {
    bytes[j] = static_cast<int>(codes[j] + 8) | static_cast<int>(codes[j + 16] + 8) << 4;
  }
}

float unpack_ggml_block(DType type, const uint8_t* block, float* codes) {
  const uint8_t* bytes = block + kScaleBytes;
  for (int j = 0; j < 32; ++j) {
    const int code = type == DType::q8_0 ? static_cast<int8_t>(bytes[j])
                                         : (bytes[j % 16] >> (j / 16 * 4) & 15) - 8;
    codes[j] = static_cast<float>(code);
  }
  uint16_t half = 0;
  std::memcpy(&half, block, kScaleBytes);
  return from_f16_bits(half);
}

void pack_e2m1_pairs(std::span<const float> codes, uint8_t* __restrict bytes) {
  for (size_t i = 0; i < codes.size() / 2; ++i) {
    bytes[i] = to_e2m1_bits(codes[2 * i]) | to_e2m1_bits(codes[2 * i + 1]) << 4;
  }
}

Tensor to_e8m0(const Tensor& scales) {
  std::vector<double> values = scales.values();
  for (double& value : values) {
    value = std::isnan(value) ? kE8m0Nan : value == 0 ? 0 : std::ilogb(value) + kE8m0Bias;
  }
  return Tensor::from_values(DType::u8, scales.shape(), values);
}

Tensor from_e8m0(const Tensor& bytes) {
  std::vector<double> values = bytes.values();
  for (double& value : values) {
    value = value == kE8m0Nan ? NAN : std::ldexp(1.0, static_cast<int>(value) - kE8m0Bias);
  }
  return Tensor::from_values(DType::f32, bytes.shape(), values);
}

}  // namespace

int64_t StoredFormat::width_for(int64_t channels) const {
  return block == 0 ? channels : channels * block_bytes / block;
}

std::optional<int64_t> StoredFormat::channels_in(int64_t width) const {
  const int64_t unit_bytes = width_for(unit());
  return width % unit_bytes == 0 ? std::optional(width / unit_bytes * unit()) : std::nullopt;
}

double StoredFormat::nearest_code(double x) const {
  if (grid != nullptr) {
    return grid->nearest(x);
  }
  const double largest = format_of(type).largest;
  return round_to(type, std::isfinite(x) ? std::clamp(x, -largest, largest) : x);
}

double StoredFormat::nearest_block_scale(double x) const {
  if (type == DType::mxfp4) {
    const double exponent = std::clamp<double>(std::logb(x), -kE8m0Bias, kE8m0Bias);
    return std::isnan(x) ? x : std::ldexp(1.0, static_cast<int>(exponent));
  }
  return stored_format(scales_apart.value_or(DType::f16)).nearest_code(x);
}

double StoredFormat::fitted_block_scale(std::span<const double> values) const {
  double extreme = 0;
  for (const double value : values) {
    extreme = std::isfinite(value) && std::abs(value) > std::abs(extreme) ? value : extreme;
  }
  if (type == DType::q4_0) {
    return nearest_block_scale(extreme / grid->lowest);
  }
  // MXFP4 rounds its scale down, and puts the extreme in the binade of 4 and 6.
  const double top = type == DType::mxfp4 ? 4 : grid->largest;
  return nearest_block_scale(static_cast<float>(std::abs(extreme) / top));
}

StoredRows StoredFormat::pack(const Codes& rows) const {
  if (block == 0) {
    return {rows.codes.cast(type)};
  }
  const Shape& shape = rows.codes.shape();
  const Tensor packed = Tensor::zeros(DType::u8, with_last(shape, width_for(shape.back())));
  const Tensor floats = rows.codes.cast(DType::f32).contiguous();
  const std::span codes(reinterpret_cast<const float*>(floats.data()), floats.size());
  uint8_t* bytes = bytes_of(packed);
  if (scales_apart) {
    vectorized([&] { pack_e2m1_pairs(codes, bytes); });
    const Tensor& scales = rows.block_scales;
    return {packed, type == DType::mxfp4 ? to_e8m0(scales) : scales.cast(*scales_apart)};
  }
  const std::vector<float> scales = rows.block_scales.values<float>();
  for (int64_t i = 0; i < std::ssize(scales); ++i) {
    pack_ggml_block(type, &codes[i * block], scales[i], bytes + i * block_bytes);
  }
  return {packed};
}

Codes StoredFormat::unpack(const StoredRows& rows) const {
  if (block == 0) {
    return {rows.bytes.cast(DType::f32)};
  }
  const Tensor packed = rows.bytes.contiguous();
  const uint8_t* bytes = bytes_of(packed);
  const int64_t channels = channels_in(packed.dim(-1)).value();
  Codes result{Tensor::zeros(DType::f32, with_last(packed.shape(), channels)),
               Tensor::zeros(DType::f32, with_last(packed.shape(), blocks_in(channels)))};
  auto* codes = reinterpret_cast<float*>(result.codes.data());
  if (!scales_apart) {
    auto* scales = reinterpret_cast<float*>(result.block_scales.data());
    for (int64_t i = 0, blocks = result.block_scales.size(); i < blocks; ++i) {
      scales[i] = unpack_ggml_block(type, bytes + i * block_bytes, codes + i * block);
    }
    return result;
  }
  for (int64_t i = 0, count = result.codes.size(); i < count; ++i) {
    codes[i] = static_cast<float>(from_e2m1_bits(bytes[i / 2] >> (i % 2 * 4)));
  }
  const Tensor& scales = rows.block_scales.value();
  result.block_scales.copy_from(type == DType::mxfp4 ? from_e8m0(scales) : scales);
  return result;
}

const StoredFormat& stored_format(DType type) {
  using enum DType;
  static const std::vector<StoredFormat> kFormats = {{f32},
                                                     {f16},
                                                     {bf16},
                                                     {e4m3, &fp8_codes(e4m3)},
                                                     {e5m2, &fp8_codes(e5m2)},
                                                     {e4m3fnuz, &fp8_codes(e4m3fnuz)},
                                                     {e5m2fnuz, &fp8_codes(e5m2fnuz)},
                                                     {i8, &kInt8Codes},
                                                     {q8_0, &kInt8Codes, 32, kScaleBytes + 32},
                                                     {q4_0, &kInt4Codes, 32, kScaleBytes + 16},
                                                     {mxfp4, &kE2m1Codes, 32, 16, u8},
                                                     {nvfp4, &kE2m1Codes, 16, 8, e4m3}};
  return kFormats.at(std::ranges::find(kFormats, type, &StoredFormat::type) - kFormats.begin());
}

int64_t row_unit(std::string_view input, const Params& params) {
  const auto type = type_named_for(input, params);
  return type ? stored_format(*type).unit() : 1;
}

}  // namespace attncheck
