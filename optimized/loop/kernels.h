// The `loop` back end: scalar loops and recurrences, a token or a line at a time.
#pragma once

#include "core/implementation.h"
#include "optimized/common/dequantized.h"
#include "optimized/common/packing.h"
#include "optimized/loop/dropout.h"

namespace attncheck::loop {

#define ATTNCHECK_VARIANT(name) Kernel name##_kernel();
#include "optimized/loop/variants.inc"
#define ATTNCHECK_VARIANT(name) Kernel name##_backward_kernel();
#include "optimized/loop/backward_variants.inc"

inline KernelTable kernels() {
  return {
#define ATTNCHECK_VARIANT(name) \
  {#name, dequantizing(drawing_dropout(by_sequence(name##_kernel())))},
#include "optimized/loop/variants.inc"
  };
}

inline KernelTable kernels_with_gradients() {
  return {
#define ATTNCHECK_VARIANT(name) {#name, drawing_dropout(by_sequence(name##_backward_kernel()))},
#include "optimized/loop/backward_variants.inc"
  };
}

}  // namespace attncheck::loop
