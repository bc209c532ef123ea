// How one kernel differs from the plain one: at most one fault, and its choices of rounding.
#pragma once

#include <bit>
#include <cfloat>
#include <cmath>

#include "core/dtype.h"
#include "selftest/faults/fault.h"

namespace attncheck::faults {

// Toward zero.
float truncated_to(DType dtype, float x);

// To the nearest number with so many fewer fraction bits, with ties to even. Not for NaN.
inline float without_last_bits(int dropped, float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  const uint32_t half_to_even = (1U << (dropped - 1)) - 1 + (bits >> dropped & 1U);
  return std::bit_cast<float>((bits + half_to_even) >> dropped << dropped);
}

// These two only select, so that loops over them are vectorized.
inline float nearest_bf16(float x) {
  const float rounded = without_last_bits(16, x);
  return std::isnan(x) ? std::copysign(NAN, x) : rounded;
}

inline float nearest_f16(float x) {
  const float size = std::abs(x);
  // The steps of an f32 from 0.5 to 1 are those of f16's subnormal numbers.
  const float subnormal = size + 0.5F - 0.5F;
  const float normal = without_last_bits(13, size);
  const float rounded = size < 0x1p-14F ? subnormal : normal;
  const float limited = rounded < 0x1p16F ? rounded : INFINITY;
  return std::copysign(std::isnan(x) ? NAN : limited, x);
}

// In a 16-bit type.
inline float nearest_in(DType dtype, float x) {
  return dtype == DType::bf16 ? nearest_bf16(x) : nearest_f16(x);
}

// 2^x, to within 8.8e-5 of itself.
float cubic_exp2(float x);

// How the parts of a row's keys are brought together.
enum class Merge {
  by_softmax,  // their lse are the scores of a second softmax
  one_by_one,  // each in turn, with the weights exp(lse of a part − lse of both)
  by_sigmoid,  // each in turn, as out − sigmoid(lse of a part − lse)·(out − the part's out)
  through_total  // all at once, with the weights exp(lse of a part − lse of all)
};

struct Quirks {
  Fault fault = Fault::none;
  int64_t limit = 0;  // the size past which a fault of real shapes acts

  // The order of a softmax's work.
  int64_t tile_keys = 64;   // also the chunk of gated_delta
  int64_t split_keys = 0;   // 0 leaves the keys whole
  int64_t split_count = 0;  // equal parts, in place of split_keys
  int64_t split_pages = 0;  // in place of both, on a paged cache
  bool tiles_are_pages = false;
  Merge merge = Merge::by_softmax;
  bool weights_from_lse = false;  // in a second pass, with no division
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
  bool three_tf32 = false;
  bool bf16_products = false;
  bool flushes_f16 = false;
  bool truncates_operands = false;
  bool truncates_outputs = false;
  bool polynomial_exp2 = false;
  bool values_in_f16 = false;

  DType storage = DType::f32;  // set for each run

  bool has(Fault candidate) const { return fault == candidate; }

  [[gnu::always_inline]] float stored(float x) const {
    if (storage == DType::f32) {
      return x;
    }
    return cut(truncates_operands ? truncated_to(storage, x) : nearest_in(storage, x));
  }

  // Whether cut() changes anything.
  bool cuts() const {
    return storage == DType::f32 ? bf16_products || tf32 : storage == DType::f16 && flushes_f16;
  }

  // What a matrix unit keeps of an operand that is already in the storage type.
  float cut(float x) const {
    constexpr uint32_t kTenFractionBits = 0xffffe000;
    if (flushes_f16 && storage == DType::f16 && std::abs(x) < 0x1p-14F) {
      return 0;
    }
    if (bf16_products && storage == DType::f32) {
      return nearest_bf16(x);
    }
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
