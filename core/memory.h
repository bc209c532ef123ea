// Memory for tensors.
#pragma once

#include <cstddef>

#include "core/tensor.h"

namespace attncheck {

// Touching new memory for the first time costs several times what copying into it does, unless its
// pages are huge.
void prefer_huge_pages(void* start, size_t bytes);

// Row-major, for a caller that writes every element.
Tensor uninitialized_tensor(DType dtype, const Shape& shape);

}  // namespace attncheck
