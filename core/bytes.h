// The bytes of a file, shared by the tensors that view them.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "core/tensor.h"

namespace attncheck {

struct Bytes {
  std::shared_ptr<void> owner;
  std::byte* data = nullptr;
  uint64_t size = 0;

  static Bytes allocate(uint64_t size);

  // Only the pages that are used get read. Writing to them leaves the file as it is.
  static Bytes map(const std::filesystem::path& path);

  std::string_view text() const { return {reinterpret_cast<const char*>(data), size}; }

  // The row-major tensor at `offset`, which the caller has checked to fit. A view if it is aligned.
  Tensor tensor_at(uint64_t offset, DType dtype, const Shape& shape) const;
};

}  // namespace attncheck
