// Whole rows of a 16-bit matrix in shared memory, and a warp's products with them.
#pragma once

#include "optimized/cuda/kernels/tiles.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// The padding puts the eight rows that ldmatrix reads into different banks.
template <int kRows, int kColumns>
using Panel = Shared<uint16_t, kRows, kColumns + kOctet>;

// Rows of a contiguous matrix.
ATTNCHECK_DEVICE Window rows_of(const Array& array, int64_t width, int64_t first, int rows) {
  return {array, first * width, width, rows, static_cast<int>(width)};
}

// Puts 0 in place of NaN and Inf, which would get past a weight of 0. Returns whether it met any.
template <DType kType>
ATTNCHECK_DEVICE bool clear_non_finite_octet(uint16_t* octet) {
  constexpr uint32_t kExponents = kType == DType::f16 ? 0x7c007c00 : 0x7f807f80;
  constexpr uint32_t kLowestExponentBits = kType == DType::f16 ? 0x04000400 : 0x00800080;
  Words& stored = view_as<Words>(octet);
  Words words = stored;
  uint32_t any = 0;
  ATTNCHECK_UNROLL
  for (uint32_t& word : words.at) {
    // Only an exponent of all ones carries into the sign bit.
    const uint32_t carries = ((word & kExponents) + kLowestExponentBits) & 0x80008000U;
    word &= ~((carries >> 15) * 0xffffU);
    any |= carries;
  }
  if (any != 0) {
    stored = words;
  }
  return any != 0;
}

// The part of a panel that a product takes: `columns` of the result from `first_column` on, each a
// sum of `depth` terms.
struct Strip {
  int columns;
  int depth;
  int first_column = 0;
};

// sums += left·right, where left(term) gives the operand for 16 terms. finish_products() must come
// before the sums are used.
template <DType kType, Sum kRight, int kDepth, int kColumns, class Left, class Right>
ATTNCHECK_DEVICE void multiply_strip(Sums<kColumns>& sums, Left left, const Right& right,
                                     const Strip& strip) {
  const auto add_steps = [&](int columns, int depth) {
    const int lane = fresh_thread_index() % kWarp;
    ATTNCHECK_UNROLL
    for (int term = 0; term < kDepth; term += kStep) {
      if (term < depth) {
        const Operand a = left(term);
        ATTNCHECK_UNROLL
        for (int column = 0; column < kColumns; column += kStep) {
          if (column < columns) {
            multiply_add<kType>(
                sums, column, a,
                right_operand<kRight>(right, strip.first_column + column, term, lane));
          }
        }
      }
    }
  };
  // See with_size().
  if (kGainsFromConstants && strip.columns >= kColumns && strip.depth >= kDepth) {
    add_steps(kColumns, kDepth);
  } else {
    add_steps(strip.columns, strip.depth);
  }
}

// The same, with a left operand that is rounded from other sums.
template <DType kType, Sum kRight, int kColumns, int kDepth, class Right>
ATTNCHECK_DEVICE void multiply_rounded(Sums<kColumns>& sums, const Sums<kDepth>& left,
                                       const Right& right, const Strip& strip) {
  const auto operand = [&](int term) { return rounded_operand<kType>(left, term); };
  multiply_strip<kType, kRight, kDepth>(sums, operand, right, strip);
}

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
