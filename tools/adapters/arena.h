// The tensors of one call, laid out as a worker's kernel sees them: with their strides, and between
// guard zones. The bytes go to the worker and come back, and any that changed are accounted for.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "tools/adapters/channel.h"

namespace attncheck::adapters {

enum class Use { input, output, updated_in_place };

struct Slot {
  std::string name;
  Use use;
  Tensor source;  // with the strides that the kernel gets
  int64_t begin;  // its bytes, from the first element to the last
  int64_t end;
  // Along this axis the kernel's stride is huge. The arena has no gaps there: the worker adds them.
  std::optional<int> spread;
  Shape strides;  // in the arena

  bool is_output() const { return use == Use::output; }
  Tensor view(std::byte* arena) const;
};

class Arena {
 public:
  void add(const std::string& name, Use use, const Tensor& source);
  const std::vector<Slot>& slots() const { return slots_; }

  // After the last add.
  const Pages& fill();
  size_t size() const { return size_; }

  // Given the bytes that came back.
  std::optional<std::string> changed_input(std::byte* returned) const;
  std::optional<std::string> stray_write(std::byte* returned) const;

 private:
  bool strays_from(const Slot& slot, std::byte* returned) const;
  bool differs(const std::byte* returned, int64_t begin, int64_t end) const;

  std::vector<Slot> slots_;
  int64_t size_ = 0;
  Pages pages_;
};

}  // namespace attncheck::adapters
