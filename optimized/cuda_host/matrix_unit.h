// ldmatrix and mma on the shim. A switch between threads costs more than either, so each lane only
// notes its share of a run of them. The warp meets once, in finish_products(), and does them all.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace attncheck::cuda::host {

// Stands for four registers of every lane, until the next finish_products().
struct Operand {
  int step;
  uint32_t batch;
};

Operand held_operand(const uint32_t (&words)[4]);
Operand shared_operand(const uint16_t* row);
Operand transposed_shared_operand(const uint16_t* row);

template <DType kType>
void mma_pair(float (&low)[4], float (&high)[4], const Operand& left, const Operand& right);

void finish_products();

// Of the blocks that have run on the calling thread.
struct MatrixCounts {
  int64_t mma = 0;
  int64_t bank_conflicts = 0;  // 8×8 matrices that ldmatrix could not read in one pass
};

MatrixCounts matrix_counts();

}  // namespace attncheck::cuda::host
