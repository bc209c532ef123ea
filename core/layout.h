// Which tensors the user keeps with sequence before heads. Inside, heads always come first.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "core/names.h"
#include "core/tensor.h"
#include "core/variant.h"

namespace attncheck {

class Layout {
 public:
  // Items are "bshd" or "bhsd", alone or after "TENSOR=".
  static Layout parse(const Names& items);

  // Refuses a named tensor that is not among these.
  void require_known(const Names& tensors) const;

  // Converts from the user's order or to it: swapping two axes is its own inverse.
  Tensor convert(std::string_view name, const Tensor& tensor, const Variant& variant) const;
  bool is_sequence_first(std::string_view name, const Variant& variant) const;

  const Names& items() const { return items_; }

 private:
  // A gradient lies as its tensor does, unless it is named itself.
  std::string_view ruling(std::string_view name) const;

  Names items_;
  bool sequence_first_ = false;
  std::map<std::string, bool, std::less<>> sequence_first_by_name_;
};

}  // namespace attncheck
