#include "core/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

namespace attncheck {
namespace {

Tensor allocate_tensor(DType dtype, const Shape& shape, bool zeroed) {
  const int64_t bytes = std::max<int64_t>(element_count(shape), 1) * byte_size(dtype);
  const std::shared_ptr<void> memory(zeroed ? std::calloc(bytes, 1) : std::malloc(bytes),
                                     std::free);
  if (!memory) {
    throw std::bad_alloc();
  }
  prefer_huge_pages(memory.get(), bytes);
  return {dtype, shape, row_major_strides(shape), static_cast<std::byte*>(memory.get()), memory};
}

}  // namespace

void prefer_huge_pages(void* start, size_t bytes) {
  constexpr size_t kHugePage = size_t{1} << 21;
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

Tensor Tensor::zeros(DType dtype, const Shape& shape) {
  return allocate_tensor(dtype, shape, /*zeroed=*/true);
}

Tensor uninitialized_tensor(DType dtype, const Shape& shape) {
  return allocate_tensor(dtype, shape, /*zeroed=*/false);
}

}  // namespace attncheck
