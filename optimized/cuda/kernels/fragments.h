// Matrices spread over a warp's registers, as mma.m16n8k16 wants them.
#pragma once

#include "optimized/cuda/kernels/memory.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// The side of what a pair of mma instructions multiplies.
inline constexpr int kStep = 16;

// The four lanes that share a row.
inline constexpr int kQuad = 4;

ATTNCHECK_DEVICE int whole_steps(int count) {
  return (count + kStep - 1) / kStep * kStep;
}

// 16 rows of f32 sums. A lane holds two rows, and in each, two of every eight columns.
template <int kColumns>
struct Sums {
  static constexpr int kGroups = kColumns / 8;
  static constexpr int kCount = 4 * kGroups;  // in each lane

  float group[kGroups][4] = {};

  // A lane's sums by one index, with the row and the column past its first that each belongs to.
  ATTNCHECK_DEVICE float& at(int i) { return group[i / 4][i % 4]; }
  ATTNCHECK_DEVICE float at(int i) const { return group[i / 4][i % 4]; }
  ATTNCHECK_DEVICE static int half_of(int i) { return i / 2 % 2; }
  ATTNCHECK_DEVICE static int column_of(int i) { return i / 4 * 8 + i % 2; }

  // `half` is 0 or 1.
  ATTNCHECK_DEVICE static int row(int half) { return lane_index() / kQuad + 8 * half; }
  ATTNCHECK_DEVICE static int first_column() { return lane_index() % kQuad * 2; }

  // Calls visit(column, left, right) on each pair of neighbours in one of this lane's rows.
  template <class Visit>
  ATTNCHECK_DEVICE void each_pair(int half, Visit visit) {
    const int first = first_column();
    const int left = 2 * half;
    ATTNCHECK_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      visit(first + 8 * g, group[g][left], group[g][left + 1]);
    }
  }

  // Calls visit(column, sum).
  template <class Visit>
  ATTNCHECK_DEVICE void each(int half, Visit visit) {
    each_pair(half, [&](int column, float& left, float& right) {
      visit(column, left);
      visit(column + 1, right);
    });
  }

  ATTNCHECK_DEVICE void scale(int half, float factor) {
    each(half, [&](int, float& sum) { sum *= factor; });
  }
};

// Sums::row(0) and Sums::first_column(), for a main loop that has no registers to spare for all
// that follows from them. See fresh_thread_index().
struct FreshCorner {
  int thread = fresh_thread_index();
  int warp = thread / kWarp;
  int row = thread % kWarp / kQuad;
  int column = thread % kQuad * 2;
};

template <class Matrix>
ATTNCHECK_DEVICE Operand left_operand(const Matrix& matrix, int row, int depth) {
  const int lane = lane_index();
  return shared_operand(matrix.at(row + lane % 16, depth + lane / 16 * 8, kOctet));
}

// Sums are laid out like a left operand, so they feed the next product without a trip to memory.
template <DType kType, int kColumns>
ATTNCHECK_DEVICE Operand rounded_operand(const Sums<kColumns>& sums, int depth) {
  const float(&low)[4] = sums.group[depth / 8];
  const float(&high)[4] = sums.group[depth / 8 + 1];
  return held_operand({pack<kType>(low[0], low[1]), pack<kType>(low[2], low[3]),
                       pack<kType>(high[0], high[1]), pack<kType>(high[2], high[3])});
}

template <Sum kSum, class Matrix>
ATTNCHECK_DEVICE Operand right_operand(const Matrix& matrix, int column, int depth,
                                       int lane = lane_index()) {
  if constexpr (kSum == Sum::over_columns) {
    return shared_operand(
        matrix.at(column + lane % 8 + lane / 16 * 8, depth + lane / 8 % 2 * 8, kOctet));
  } else {
    return transposed_shared_operand(matrix.at(depth + lane % 16, column + lane / 16 * 8, kOctet));
  }
}

// Adds left·right to the 16 columns from `column`. See finish_products().
template <DType kType, int kColumns>
ATTNCHECK_DEVICE void multiply_add(Sums<kColumns>& sums, int column, const Operand& left,
                                   const Operand& right) {
  mma_pair<kType>(sums.group[column / 8], sums.group[column / 8 + 1], left, right);
}

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
