#include "properties/checks/sparse.h"

#include <sys/mman.h>

#include "core/implementation.h"

namespace attncheck {

Tensor spread_copy(const Tensor& source, int axis, int64_t stride) {
  Shape piece = source.shape();
  piece[axis] = 1;
  Shape strides = row_major_strides(piece);
  strides[axis] = stride;
  const int64_t width = byte_size(source.dtype());
  const int64_t front = kPastInt32 * width;
  const size_t size = front + source.dim(axis) * stride * width;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    throw Unsupported("the system refuses the address space for offsets past 2^31");
  }
  madvise(start, size, MADV_NOHUGEPAGE);
  const std::shared_ptr<void> mapping(start, [size](void* first) { munmap(first, size); });
  Tensor copy(source.dtype(), source.shape(), strides, static_cast<std::byte*>(start) + front,
              mapping);
  copy.copy_from(source);
  return copy;
}

std::optional<int> spread_axis(const Tensor& tensor) {
  // A third of a fused projection has gaps of twice its size, and is not sparse.
  constexpr int64_t kLeastGap = 4;
  for (int axis = 0; axis < tensor.rank() && tensor.size() > 0; ++axis) {
    const int64_t stride = tensor.strides()[axis];
    const int64_t piece = bytes_spanned(tensor.slice(axis, 0, 1)) / byte_size(tensor.dtype());
    if ((tensor.dim(axis) - 1) * stride >= kPastInt32 && stride >= kLeastGap * piece) {
      return axis;
    }
  }
  return std::nullopt;
}

int64_t bytes_spanned(const Tensor& tensor) {
  int64_t last = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    last += (tensor.dim(axis) - 1) * tensor.strides()[axis];
  }
  return tensor.size() == 0 ? 0 : (last + 1) * byte_size(tensor.dtype());
}

}  // namespace attncheck
