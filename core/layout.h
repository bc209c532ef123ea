// Which tensors the user keeps with sequence before heads. Inside, heads always come first.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "core/names.h"
#include "core/tensor.h"

namespace attncheck {

class Layout {
 public:
  // Items are "bshd" or "bhsd", alone or after "TENSOR=".
  static Layout parse(const Names& items);

  // Refuses a named tensor that is not among these.
  void require_known(const Names& tensors) const;

  // Converts from the user's order or to it: swapping two axes is its own inverse.
  Tensor convert(std::string_view name, const Tensor& tensor, bool variant_has_heads) const;

  const Names& items() const { return items_; }

 private:
  Names items_;
  bool sequence_first_ = false;
  std::map<std::string, bool, std::less<>> sequence_first_by_name_;
};

}  // namespace attncheck
