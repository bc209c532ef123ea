// The `eigen` back end: each variant as products of whole matrices.
#pragma once

#include "core/implementation.h"
#include "optimized/common/packing.h"

namespace attncheck::eigen {

#define ATTNCHECK_VARIANT(name) Kernel name##_kernel();
#include "optimized/eigen/variants.inc"

inline KernelTable kernels() {
  return {
#define ATTNCHECK_VARIANT(name) {#name, by_sequence(name##_kernel())},
#include "optimized/eigen/variants.inc"
  };
}

}  // namespace attncheck::eigen
