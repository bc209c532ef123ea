// Memory on a device, which lasts as long as its owner.
#pragma once

#include <algorithm>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "reference/gpu/device.h"

namespace attncheck::reference::gpu {

class Memory {
 public:
  explicit Memory(Device& device) : device_(&device) {}

  // Its contents are undefined.
  template <class T>
  Span<T> take(int64_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    // An empty span still exists.
    held_.push_back(device_->allocate(std::max<int64_t>(count, 1) * bytes_of<T>(1)));
    return {reinterpret_cast<T*>(held_.back().get()), count};
  }

  template <class T>
  Span<T> zeros(int64_t count) {
    const Span<T> span = take<T>(count);
    clear(span);
    return span;
  }

  template <class T>
  Span<T> copy_of(const std::vector<T>& values) {
    const Span<T> span = take<T>(std::ssize(values));
    if (span.size > 0) {
      device_->upload(reinterpret_cast<std::byte*>(span.data),
                      reinterpret_cast<const std::byte*>(values.data()), bytes_of<T>(span.size));
    }
    return span;
  }

  Numbers numbers(int64_t count, bool narrow = false) {
    return narrow ? Numbers{.narrow = take<float>(count)} : Numbers{.wide = take<double>(count)};
  }

  // `narrow` is for all but the values.
  Moments moments(int64_t count, bool narrow = false) {
    return {numbers(count), numbers(count, narrow), numbers(count, narrow)};
  }

  Sums sums(int64_t count, bool narrow = false) {
    return {numbers(count), numbers(count, narrow), numbers(count, narrow), numbers(count, narrow)};
  }

  template <class T>
  void clear(Span<T> span) const {
    if (span.size > 0) {
      device_->clear(reinterpret_cast<std::byte*>(span.data), bytes_of<T>(span.size));
    }
  }

  // Any span on the device, as the launches so far leave it.
  template <class T>
  std::vector<T> fetch(Span<T> span) const {
    std::vector<T> values(span.size);
    if (span.size > 0) {
      device_->download(reinterpret_cast<std::byte*>(values.data()),
                        reinterpret_cast<const std::byte*>(span.data), bytes_of<T>(span.size));
    }
    return values;
  }

 private:
  template <class T>
  static int64_t bytes_of(int64_t count) {
    return count * static_cast<int64_t>(sizeof(T));
  }

  Device* device_;
  std::vector<std::shared_ptr<std::byte>> held_;
};

}  // namespace attncheck::reference::gpu
