#include "tools/adapters/arena.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "properties/checks/execution.h"
#include "properties/checks/sparse.h"

namespace attncheck::adapters {
namespace {

// What DLPack promises, and cudaMalloc gives.
constexpr int64_t kAlignment = 256;
// A row of 576 f32, the largest head size that is generated. It keeps the alignment.
constexpr int64_t kGuardBytes = 2304;

}  // namespace

Tensor Slot::view(std::byte* arena) const {
  return {source.dtype(), source.shape(), strides, arena + begin, nullptr};
}

void Arena::add(const std::string& name, Use use, const Tensor& source) {
  Slot slot{name, use, source, size_ + kGuardBytes, 0, spread_axis(source), source.strides()};
  if (slot.spread) {
    slot.strides[*slot.spread] =
        bytes_spanned(source.slice(*slot.spread, 0, 1)) / byte_size(source.dtype());
  }
  slot.end =
      slot.begin + bytes_spanned({source.dtype(), source.shape(), slot.strides, nullptr, nullptr});
  size_ = (slot.end + kGuardBytes + kAlignment - 1) / kAlignment * kAlignment;
  slots_.push_back(slot);
}

const Pages& Arena::fill() {
  pages_ = Pages(size_);
  int64_t marked = 0;
  const auto mark_up_to = [&](int64_t end) {
    std::fill(reinterpret_cast<uint16_t*>(pages_.data()) + marked / 2,
              reinterpret_cast<uint16_t*>(pages_.data()) + (end + 1) / 2, kUnwrittenMark);
  };
  for (const Slot& slot : slots_) {
    // An input without gaps is about to cover its own bytes.
    if (!slot.is_output() && slot.end - slot.begin == slot.source.byte_count()) {
      mark_up_to(slot.begin);
      marked = slot.end;
    }
  }
  mark_up_to(size_);
  for (const Slot& slot : slots_) {
    if (!slot.is_output()) {
      slot.view(pages_.data()).copy_from(slot.source);
    }
  }
  return pages_;
}

bool Arena::differs(const std::byte* returned, int64_t begin, int64_t end) const {
  return std::memcmp(pages_.data() + begin, returned + begin, end - begin) != 0;
}

bool Arena::strays_from(const Slot& slot, std::byte* returned) const {
  if (differs(returned, slot.begin - kGuardBytes, slot.begin) ||
      differs(returned, slot.end, slot.end + kGuardBytes)) {
    return true;
  }
  if (slot.end - slot.begin == slot.source.byte_count()) {
    return false;
  }
  // The gaps of a strided view have to stay. With its elements put back, all is as it was sent.
  const Pages restored(slot.end);
  std::memcpy(restored.data() + slot.begin, returned + slot.begin, slot.end - slot.begin);
  slot.view(restored.data()).copy_from(slot.source);
  return differs(restored.data(), slot.begin, slot.end);
}

std::optional<std::string> Arena::changed_input(std::byte* returned) const {
  for (const Slot& slot : slots_) {
    if (slot.use == Use::input &&
        differs(returned, slot.begin - kGuardBytes, slot.end + kGuardBytes)) {
      return same_bits(slot.view(returned), slot.source)
                 ? fmt::format("it wrote next to its input '{}'", slot.name)
                 : fmt::format("it changed its input '{}'", slot.name);
    }
  }
  return std::nullopt;
}

std::optional<std::string> Arena::stray_write(std::byte* returned) const {
  for (const Slot& slot : slots_) {
    if (slot.use != Use::input && strays_from(slot, returned)) {
      return fmt::format("it wrote outside '{}'", slot.name);
    }
  }
  return std::nullopt;
}

}  // namespace attncheck::adapters
