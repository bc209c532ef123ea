// From values to codes and scales.
#include <algorithm>

#include "selftest/faults/quantizing.h"

namespace attncheck::faults::quantizing {
namespace {

constexpr int64_t kQ8Channels = 32;

float largest_code(Code code) {
  return code == Code::e4m3 ? 448 : code == Code::e5m2 ? 57344 : 127;
}

// The gap between the codes around `size`.
float code_step(Code code, float size) {
  constexpr uint32_t kExponent = 0x7f800000;
  const auto binade = std::bit_cast<float>(std::bit_cast<uint32_t>(size) & kExponent);
  switch (code) {
    case Code::e4m3:
      return std::max(binade, 0x1p-6F) / 8;
    case Code::e5m2:
      return std::max(binade, 0x1p-14F) / 4;
    default:
      return 1;
  }
}

float scale_from(float largest, Code code, const Scheme& scheme, DType storage) {
  const bool wraps = scheme.slip == Slip::code_128_wraps && code == Code::int8;
  const float exact = largest / (wraps ? 128 : largest_code(code));
  if (!std::isnormal(exact) || scheme.scaling == Scaling::none) {
    return 1;
  }
  if (scheme.scaling == Scaling::power_of_two) {
    return std::exp2(std::ceil(std::log2(exact)));
  }
  return scheme.scaling == Scaling::exact ? exact : static_cast<float>(round_to(storage, exact));
}

float largest_in(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) {
    largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  }
  return largest;
}

// ggml finds the codes with an f32 scale, and stores that in f16.
void round_to_q8_blocks(std::span<float> row, const Scheme& scheme) {
  const bool truncates = scheme.slip == Slip::inputs_truncated;
  float stored = 0;
  for (size_t first = 0; first < row.size(); first += kQ8Channels) {
    const auto block = row.subspan(first, std::min<size_t>(kQ8Channels, row.size() - first));
    const float scale = largest_in(block) / largest_code(Code::q8_0);
    if (first == 0 || scheme.slip != Slip::first_q8_scale_for_all) {
      stored = nearest_in(DType::f16, scale);
    }
    for (float& value : block) {
      value = scale > 0 ? stored * to_code(Code::q8_0, value / scale, truncates) : value;
    }
  }
}

void find_scales(CodedMatrix& coded, const InputScheme& own,
                 const std::function<float(float)>& scale_for, float largest) {
  const Matrix& values = coded.codes;
  if (own.sharing == Sharing::rows) {
    for (int64_t first = 0; first < values.rows; first += own.rows) {
      const int64_t count = std::min(own.rows, values.rows - first);
      std::fill_n(coded.row_scales.begin() + first, count,
                  scale_for(largest_in(values.row_block(first, count).values)));
    }
  } else if (own.sharing == Sharing::channel) {
    const Matrix columns = values.transposed();
    for (int64_t c = 0; c < values.cols; ++c) {
      coded.channel_scales[c] = scale_for(largest_in(columns.row(c)));
    }
  } else {
    std::ranges::fill(
        coded.row_scales,
        scale_for(own.sharing == Sharing::head ? largest_in(values.values) : largest));
  }
}

}  // namespace

float to_code(Code code, float x, bool truncates) {
  if (code == Code::none || !std::isfinite(x)) {
    return x;
  }
  if (code == Code::f16) {
    return nearest_in(DType::f16, x);
  }
  const float size = std::min(std::abs(x), largest_code(code));
  const float step = code_step(code, size);
  // A sum with 2^23 has no fraction bits left.
  const float steps = truncates ? std::floor(size / step) : (size / step + 0x1p23F) - 0x1p23F;
  return std::copysign(steps * step, x);
}

CodedMatrix quantize_head(Matrix values, const InputScheme& own, const Scheme& scheme,
                          float largest, DType storage) {
  const int64_t rows = values.rows;
  const int64_t channels = values.cols;
  CodedMatrix coded{std::move(values), std::vector<float>(rows, 1),
                    std::vector<float>(channels, 1)};
  if (own.code == Code::q8_0) {
    for (int64_t row = 0; row < rows; ++row) {
      round_to_q8_blocks(coded.codes.row(row), scheme);
    }
    return coded;
  }
  if (own.code != Code::none && own.code != Code::f16) {
    const auto scale_for = [&](float size) { return scale_from(size, own.code, scheme, storage); };
    find_scales(coded, own, scale_for, largest);
  }
  const bool is_int8 = own.code == Code::int8;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t c = 0; c < channels; ++c) {
      float& value = coded.codes.at(row, c);
      const float scaled = value / coded.row_scales[row] / coded.channel_scales[c];
      const bool wraps = is_int8 && scheme.slip == Slip::code_128_wraps && scaled > 127.5F;
      value = wraps ? -128 : to_code(own.code, scaled, scheme.slip == Slip::inputs_truncated);
    }
    coded.row_scales[row] *= is_int8 && scheme.slip == Slip::descale_by_128 ? 127.0F / 128 : 1;
  }
  return coded;
}

}  // namespace attncheck::faults::quantizing
