// How one stored element is read and written.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "core/dtype.h"
#include "core/stored/codes.h"

namespace attncheck::codecs {

template <class T>
struct Native {
  using Stored = T;
  static T load(T stored) { return stored; }
  static T store(double value) { return static_cast<T>(value); }
};

struct Half {
  using Stored = uint16_t;
  static float load(uint16_t bits) { return from_f16_bits(bits); }
  static uint16_t store(double value) { return to_f16_bits(value); }
};

struct Brain {
  using Stored = uint16_t;
  static float load(uint16_t bits) { return from_bf16_bits(bits); }
  static uint16_t store(double value) { return to_bf16_bits(value); }
};

template <DType Type>
struct Fp8 {
  using Stored = uint8_t;
  static float load(uint8_t bits) { return from_fp8_bits(Type, bits); }
  static uint8_t store(double value) { return to_fp8_bits(Type, value); }
};

struct Flag {
  using Stored = uint8_t;
  static bool load(uint8_t byte) { return byte != 0; }
  static uint8_t store(double value) { return value != 0 ? 1 : 0; }
};

template <class Visitor>
void with_codec(DType dtype, Visitor visit) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ in their template arguments.
  switch (dtype) {
    case DType::f64:
      return visit(Native<double>{});
    case DType::f32:
      return visit(Native<float>{});
    case DType::f16:
      return visit(Half{});
    case DType::bf16:
      return visit(Brain{});
    case DType::i64:
      return visit(Native<int64_t>{});
    case DType::i32:
      return visit(Native<int32_t>{});
    case DType::i16:
      return visit(Native<int16_t>{});
    case DType::i8:
      return visit(Native<int8_t>{});
    case DType::u64:
      return visit(Native<uint64_t>{});
    case DType::u32:
      return visit(Native<uint32_t>{});
    case DType::u16:
      return visit(Native<uint16_t>{});
    case DType::u8:
      return visit(Native<uint8_t>{});
    case DType::boolean:
      return visit(Flag{});
    case DType::e4m3:
      return visit(Fp8<DType::e4m3>{});
    case DType::e5m2:
      return visit(Fp8<DType::e5m2>{});
    case DType::e4m3fnuz:
      return visit(Fp8<DType::e4m3fnuz>{});
    case DType::e5m2fnuz:
      return visit(Fp8<DType::e5m2fnuz>{});
    default:
      throw std::logic_error("a tensor holds blocks as u8");
  }
  // NOLINTEND(bugprone-branch-clone)
}

}  // namespace attncheck::codecs
