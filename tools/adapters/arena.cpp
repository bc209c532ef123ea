#include "tools/adapters/arena.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "properties/checks/execution.h"

namespace attncheck::adapters {
namespace {

// What DLPack promises, and cudaMalloc gives.
constexpr int64_t kAlignment = 256;
// A row of 256 f32, the largest head size that is generated.
constexpr int64_t kGuardBytes = 1024;

int64_t bytes_spanned(const Tensor& tensor) {
  int64_t last = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    last += (tensor.dim(axis) - 1) * tensor.strides()[axis];
  }
  return tensor.size() == 0 ? 0 : (last + 1) * byte_size(tensor.dtype());
}

}  // namespace

Tensor Slot::view(std::byte* arena) const {
  return {source.dtype(), source.shape(), source.strides(), arena + begin, nullptr};
}

void Arena::add(const std::string& name, bool is_output, const Tensor& source) {
  const int64_t begin = size_ + kGuardBytes;
  const int64_t end = begin + bytes_spanned(source);
  slots_.push_back({name, is_output, source, begin, end});
  size_ = (end + kGuardBytes + kAlignment - 1) / kAlignment * kAlignment;
}

const Pages& Arena::fill() {
  pages_ = Pages(size_);
  std::fill_n(reinterpret_cast<uint16_t*>(pages_.data()), size_ / 2, kUnwrittenMark);
  for (const Slot& slot : slots_) {
    if (!slot.is_output) {
      slot.view(pages_.data()).copy_from(slot.source);
    }
  }
  return pages_;
}

bool Arena::differs(const std::byte* returned, int64_t begin, int64_t end) const {
  return std::memcmp(pages_.data() + begin, returned + begin, end - begin) != 0;
}

std::optional<std::string> Arena::changed_input(std::byte* returned) const {
  for (const Slot& slot : slots_) {
    if (!slot.is_output && differs(returned, slot.begin - kGuardBytes, slot.end + kGuardBytes)) {
      return same_bits(slot.view(returned), slot.source)
                 ? fmt::format("it wrote next to its input '{}'", slot.name)
                 : fmt::format("it changed its input '{}'", slot.name);
    }
  }
  return std::nullopt;
}

std::optional<std::string> Arena::stray_write(std::byte* returned) const {
  for (const Slot& slot : slots_) {
    if (slot.is_output && (differs(returned, slot.begin - kGuardBytes, slot.begin) ||
                           differs(returned, slot.end, slot.end + kGuardBytes))) {
      return fmt::format("it wrote outside '{}'", slot.name);
    }
  }
  return std::nullopt;
}

}  // namespace attncheck::adapters
