// Tensors whose offsets pass 32 bits, on memory of which only the pages in use exist.
#pragma once

#include <optional>

#include "core/tensor.h"

namespace attncheck {

// The first offset that an int32 does not hold.
inline constexpr int64_t kPastInt32 = int64_t{1} << 31;

// A copy in which `axis` has this stride, and the other axes are row-major. An offset that wraps
// in 32 bits stays inside the mapping. Throws Unsupported if the system refuses the address space.
Tensor spread_copy(const Tensor& source, int axis, int64_t stride);

// The axis along which a tensor is spread like that, if it is.
std::optional<int> spread_axis(const Tensor& tensor);

// From the first element to the end of the last.
int64_t bytes_spanned(const Tensor& tensor);

inline double in_gibibytes(double bytes) {
  return bytes / (1 << 30);
}

}  // namespace attncheck
