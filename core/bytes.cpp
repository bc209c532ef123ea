#include "core/bytes.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "core/error.h"

namespace attncheck {

Bytes Bytes::allocate(uint64_t size) {
  const std::shared_ptr<void> memory(std::malloc(std::max<uint64_t>(size, 1)), std::free);
  if (!memory) {
    throw std::bad_alloc();
  }
  return {memory, static_cast<std::byte*>(memory.get()), size};
}

Bytes Bytes::map(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::is_other(path, error)) {
    refuse("this is a pipe or a device; save the data to a file first");
  }
  const uint64_t size = std::filesystem::file_size(path, error);
  if (error) {
    refuse("{}", error.message());
  }
  if (size == 0) {
    refuse("truncated: the file is empty");
  }
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) {
    refuse("{}", std::strerror(errno));
  }
  const int flags = MAP_PRIVATE | MAP_NORESERVE;
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  close(descriptor);
  if (address == MAP_FAILED) {
    refuse("{}", std::strerror(errno));
  }
  return {std::shared_ptr<void>(address, [size](void* start) { munmap(start, size); }),
          static_cast<std::byte*>(address), size};
}

Tensor Bytes::tensor_at(uint64_t offset, DType dtype, const Shape& shape) const {
  std::byte* first = data + offset;
  if (reinterpret_cast<uintptr_t>(first) % byte_size(dtype) == 0) {
    return {dtype, shape, row_major_strides(shape), first, owner};
  }
  Tensor aligned = Tensor::zeros(dtype, shape);
  std::memcpy(aligned.data(), first, aligned.byte_count());
  return aligned;
}

}  // namespace attncheck
