// Products of bf16 numbers with AVX512-BF16's vdpbf16ps. A *pair* is two bf16 numbers in the place
// of one float, the first in its low half.
#pragma once

#include "optimized/simd/tiles/tiles.h"

namespace attncheck::simd {

// Whether the instruction set in use multiplies pairs, or has been told to emulate that.
bool has_pair_products();

// For tests: the targets without the instruction take an exact and slow emulation of it.
void emulate_pair_products(bool emulate);

// What the instruction does in one lane, as Intel's manual defines it: a fused multiply-add of the
// high halves and then one of the low halves. Each rounds to nearest even, and takes subnormal
// operands and results as 0.
float emulated_pair_product(uint32_t left, uint32_t right, float sum);

// As multiply, where `left` and `right` hold pairs, and `depth` counts them. Only for a target that
// has_pair_products.
void multiply_pairs(const Product& product, Upcoming upcoming = {});

// to[i] = rows 2i and 2i + 1 in pairs, rounded to nearest even. An odd last row is paired with 0.
void pair_rows(Source from, int64_t rows, int64_t columns, Target to);

// Whether any of so many pairs holds a subnormal number.
bool has_subnormals(const float* pairs, int64_t count);

}  // namespace attncheck::simd
