#include "optimized/common/byte_codes.h"

#include <algorithm>
#include <cmath>

namespace attncheck {
namespace {

struct ByteFloat {
  int fraction_bits;
  int bias;
  float largest;
  bool has_negative_zero;  // without one, its bits are the only NaN
};

ByteFloat byte_float(DType type) {
  switch (type) {
    case DType::e4m3:
      return {3, 7, 448, true};
    case DType::e5m2:
      return {2, 15, 57344, true};
    case DType::e4m3fnuz:
      return {3, 8, 240, false};
    default:
      return {2, 16, 57344, false};
  }
}

int float_code(const ByteFloat& format, float value) {
  if (std::isnan(value)) {
    return format.has_negative_zero ? 0x7f : 0x80;
  }
  const float size = std::min(std::abs(value), format.largest);
  const int least = 1 - format.bias;
  const int exponent = size == 0 ? least : std::max(std::ilogb(size), least);
  // The leading 1, and any carry from rounding, add to the exponent's field.
  const auto steps = static_cast<int>(std::rint(std::ldexp(size, format.fraction_bits - exponent)));
  const int bits = ((exponent - least) << format.fraction_bits) + steps;
  return std::signbit(value) && (bits != 0 || format.has_negative_zero) ? bits | 0x80 : bits;
}

}  // namespace

std::byte saturated_code(DType type, float value) {
  if (type != DType::i8) {
    return static_cast<std::byte>(float_code(byte_float(type), value));
  }
  const float whole = std::isnan(value) ? 0 : std::rint(std::clamp(value, -128.0F, 127.0F));
  return static_cast<std::byte>(static_cast<int8_t>(whole));
}

float descale_for(const Problem& problem, const std::string& tokens) {
  const Tensor* descale = problem.find(tokens + "_descale");
  return descale != nullptr ? descale->values<float>()[0] : 1;
}

}  // namespace attncheck
