// How one kernel differs from the plain one: at most one fault, and its choices of rounding.
#pragma once

#include <bit>
#include <cfloat>
#include <cmath>

#include "core/dtype.h"
#include "properties/faults/fault.h"

namespace attncheck::faults {

struct Quirks {
  Fault fault = Fault::none;

  // The order of a softmax's work.
  int64_t tile_keys = 64;  // also the chunk of gated_delta
  int64_t split_keys = 0;  // 0 leaves the keys whole
  bool reversed_tiles = false;
  bool exp2 = false;
  bool lazy_rescaling = false;
  bool offset_maximum = false;

  // What is rounded to the storage type, by its role in a contract.
  bool rounds_operands = false;
  bool rounds_query = false;
  bool rounds_summands = false;
  bool rounds_intermediates = false;

  // The arithmetic itself.
  bool tf32 = false;
  bool truncating_sums = false;
  bool flush_to_zero = false;
  bool approximate_tanh = false;
  bool f32_angles = false;

  DType storage = DType::f32;  // set for each run

  bool has(Fault candidate) const { return fault == candidate; }

  float stored(float x) const {
    return storage == DType::f32 ? x : static_cast<float>(round_to(storage, x));
  }

  // What a matrix unit keeps of an operand that is already in the storage type.
  float cut(float x) const {
    constexpr uint32_t kTenFractionBits = 0xffffe000;
    if (!tf32 || storage != DType::f32 || std::isnan(x)) {
      return x;
    }
    return std::bit_cast<float>(std::bit_cast<uint32_t>(x) & kTenFractionBits);
  }

  float operand(float x) const { return rounds_operands ? cut(stored(x)) : x; }
  float summand(float x) const { return rounds_summands ? cut(stored(x)) : x; }
  float intermediate(float x) const { return rounds_intermediates ? stored(x) : x; }
  float flushed(float x) const { return flush_to_zero && std::abs(x) < FLT_MIN ? 0 : x; }
};

}  // namespace attncheck::faults
