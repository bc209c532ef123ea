// The part of a contract that lets a softmax kernel quantize inside. See docs/quantizing.md.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "core/dtype.h"
#include "core/names.h"

namespace attncheck {

// The types that a tensor may be rounded to. A kernel may use any one of them, or none. All but
// those of 16 bits come with a scale of the kernel's own.
using Grids = std::set<DType>;

inline bool is_fp8(DType dtype) {
  return dtype >= DType::e4m3 && dtype <= DType::e5m2fnuz;
}

bool has_fp8(const Grids& grids);

// How products of two fp8 numbers are summed, from the best to the worst.
enum class Fp8Sums {
  f32,
  flushed,    // in Hopper's short accumulator, which is added to an f32 one every 128 products
  unflushed,  // in that accumulator alone
};

// That accumulator keeps 13 fraction bits, truncates, and takes 32 products in a step.
inline constexpr double kShortUnit = 0x1p-13;
inline constexpr int64_t kProductsPerStep = 32;
// DeepGEMM's interval, and SageAttention's longest tile of keys.
inline constexpr int64_t kProductsPerFlush = 128;

struct Quantization {
  // For `block_rows`: more than any head has.
  static constexpr int64_t kWholeTensor = int64_t{1} << 60;

  Grids q;
  Grids k;
  Grids v;
  Grids weights;
  bool q_follows_k = false;  // as in ggml, q is rounded to suit the type of the cache
  Fp8Sums sums = Fp8Sums::f32;
  double prescale = 256;     // the least factor on fp8 weights: FlashAttention 3's
  int64_t block_rows = 128;  // the most rows that share an int8 scale: SageAttention's
  bool unsmoothed = false;   // k may keep its mean when it is rounded to int8
  bool unscaled = false;     // inputs may be cast to fp8 as they are
  bool normalized = false;   // weights may be divided by their sum before they are rounded
  bool rounded_sum = false;  // that sum may be of the rounded weights

  // The items of a contract that are words, such as fp8, and the left sides of the others.
  static const Names& words();
  static const Names& keys();
  static bool has_item(const std::string& item);

  // From those items of a contract that are about quantizing. Refuses a detail of something that
  // no item allows, such as a prescale without fp8 weights.
  static Quantization parse(const Names& items);
  // The way back.
  Names items() const;

  bool any() const { return *this != Quantization(); }
  bool has_int8() const { return q.contains(DType::i8) || k.contains(DType::i8); }
  // Whether an element's rounding depends on other tokens, through a scale or a mean.
  bool couples_tokens() const { return has_fp8(q) || has_fp8(k) || has_fp8(v) || has_int8(); }
  // Whether many rows can share an error that looks like a wrong factor or scale.
  bool may_scale() const { return couples_tokens() || has_fp8(weights) || sums != Fp8Sums::f32; }
  // The least that allows both.
  Quantization joined(const Quantization& other) const;

  bool operator==(const Quantization&) const = default;
};

// What ggml rounds q to, for a cache of keys in this type. Empty if it does not.
Grids ggml_query_grids(DType k);

}  // namespace attncheck
