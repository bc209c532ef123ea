#include "core/dtype.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/codecs.h"
#include "core/names.h"

namespace attncheck {
namespace {

struct TypeInfo {
  const char* name;
  int bytes;
  int fraction_bits;
  int min_exponent;  // of a normal number
};

// In the order of DType.
constexpr std::array<TypeInfo, 21> kTypes = {{{"f64", 8, 52, -1022},
                                              {"f32", 4, 23, -126},
                                              {"f16", 2, 10, -14},
                                              {"bf16", 2, 7, -126},
                                              {"i64", 8},
                                              {"i32", 4},
                                              {"i16", 2},
                                              {"i8", 1},
                                              {"u64", 8},
                                              {"u32", 4},
                                              {"u16", 2},
                                              {"u8", 1},
                                              {"bool", 1},
                                              {"e4m3", 1},
                                              {"e5m2", 1},
                                              {"e4m3fnuz", 1},
                                              {"e5m2fnuz", 1},
                                              {"q8_0", 1},
                                              {"q4_0", 1},
                                              {"mxfp4", 1},
                                              {"nvfp4", 1}}};

// The first name of each is ours. The others are PyTorch's, NumPy's and vLLM's.
const std::vector<std::pair<DType, Names>>& type_spellings() {
  static const std::vector<std::pair<DType, Names>> kSpellings = {
      {DType::f64, {"f64", "fp64", "float64"}},
      {DType::f32, {"f32", "fp32", "float32"}},
      {DType::f16, {"f16", "fp16", "float16"}},
      {DType::bf16, {"bf16", "bfloat16"}},
      {DType::e4m3, {"e4m3", "e4m3fn", "float8_e4m3fn", "fp8_e4m3"}},
      {DType::e5m2, {"e5m2", "float8_e5m2", "fp8_e5m2"}},
      {DType::e4m3fnuz, {"e4m3fnuz", "float8_e4m3fnuz"}},
      {DType::e5m2fnuz, {"e5m2fnuz", "float8_e5m2fnuz"}},
      {DType::i8, {"int8", "i8"}},
      {DType::q8_0, {"q8_0", "Q8_0"}},
      {DType::q4_0, {"q4_0", "Q4_0"}},
      {DType::mxfp4, {"mxfp4"}},
      {DType::nvfp4, {"nvfp4"}}};
  return kSpellings;
}

DType parse_type(std::string_view name, bool only_floats) {
  Names known;
  for (const auto& [dtype, spellings] : type_spellings()) {
    if (only_floats && !is_float(dtype)) {
      continue;
    }
    if (contains(spellings, name)) {
      return dtype;
    }
    known.push_back(spellings[0]);
  }
  refuse_unknown("dtype", name, known);
}

constexpr const TypeInfo& info(DType dtype) {
  return kTypes[static_cast<size_t>(dtype)];
}

constexpr int kDoubleFractionBits = 52;
constexpr int kDoubleBias = 1023;

int exponent_of(double value) {
  const auto bits = std::bit_cast<uint64_t>(value);
  return static_cast<int>((bits >> kDoubleFractionBits) & 0x7ff) - kDoubleBias;
}

double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + kDoubleBias)
                               << kDoubleFractionBits);
}

}  // namespace

std::string name_of(DType dtype) {
  return info(dtype).name;
}

int64_t byte_size(DType dtype) {
  return info(dtype).bytes;
}

bool is_float(DType dtype) {
  return info(dtype).fraction_bits > 0;
}

bool is_integer(DType dtype) {
  return dtype >= DType::i64 && dtype <= DType::u8;
}

bool is_quantized(DType dtype) {
  return dtype == DType::i8 || dtype >= DType::e4m3;
}

DType parse_float_type(std::string_view name) {
  return parse_type(name, /*only_floats=*/true);
}

DType parse_stored_type(std::string_view name) {
  return parse_type(name, /*only_floats=*/false);
}

std::string stored_name_of(DType dtype) {
  return dtype == DType::i8 ? "int8" : name_of(dtype);
}

Names stored_type_names() {
  Names names;
  for (const auto& [dtype, spellings] : type_spellings()) {
    if (dtype != DType::f64) {
      names.push_back(spellings[0]);
    }
  }
  return names;
}

DType accumulator_type(DType storage) {
  return storage == DType::f64 ? DType::f64 : DType::f32;
}

uint16_t to_f16_bits(double value) {
  return codecs::Half::store(value);
}

uint16_t to_bf16_bits(double value) {
  return codecs::Brain::store(value);
}

float from_f16_bits(uint16_t bits) {
  return codecs::Half::load(bits);
}

double round_to(DType dtype, double value) {
  switch (dtype) {
    case DType::f32:
      return static_cast<float>(value);
    case DType::f16:
      return codecs::Half::load(codecs::Half::store(value));
    case DType::bf16:
      return codecs::Brain::load(codecs::Brain::store(value));
    default:
      return value;
  }
}

double ulp_of(DType dtype, double value) {
  const TypeInfo& type = info(dtype);
  const int exponent = std::clamp(exponent_of(value), type.min_exponent, 1 - type.min_exponent);
  return power_of_two(exponent) * power_of_two(-type.fraction_bits);
}

}  // namespace attncheck
