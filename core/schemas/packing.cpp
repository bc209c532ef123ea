// Several sequences packed end to end in one batch item.
#include <algorithm>

#include "core/schemas/schemas.h"

namespace attncheck::schemas {

std::optional<std::vector<double>> declare_offsets(Binder& binder, const std::string& name,
                                                   const std::string& length) {
  const Tensor* tensor = binder.optional(name);
  if (tensor == nullptr) {
    return std::nullopt;
  }
  if (binder.dim("B") != 1) {
    refuse("tensor '{}' needs B=1, with the sequences end to end along {}; found B={}", name,
           length, binder.dim("B"));
  }
  std::vector<double> offsets = tensor->values();
  if (offsets.front() != 0) {
    refuse("tensor '{}': expected 0 and then the running sum of the lengths, found {} first", name,
           offsets.front());
  }
  if (const auto drop = std::ranges::is_sorted_until(offsets); drop != offsets.end()) {
    refuse("tensor '{}': expected a running sum, which never falls; found {} after {} at [{}]",
           name, *drop, drop[-1], drop - offsets.begin());
  }
  if (offsets.back() != static_cast<double>(binder.dim(length))) {
    refuse("tensor '{}': expected it to end at {}={}, found {}", name, length, binder.dim(length),
           offsets.back());
  }
  binder.define("N", std::ssize(offsets) - 1);
  return offsets;
}

std::string declare_sequences(Binder& binder) {
  return declare_offsets(binder, "cu_seqlens", "L") ? "N" : "B";
}

}  // namespace attncheck::schemas
