// A precision contract says where an implementation may round. See docs/passing.md.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/dtype.h"
#include "core/names.h"

namespace attncheck {

// What one rounding can do to a number.
struct Format {
  std::string name;
  double unit;     // the largest relative error
  double tiny;     // the largest absolute error near zero
  double largest;  // beyond this it overflows
  bool truncates = false;

  bool operator==(const Format&) const = default;
};

Format format_of(DType dtype);

enum class Role {
  operand,       // a computed operand of a matrix product, such as the softmax weights
  query,         // q after it is multiplied by the scale
  summand,       // a term summed into `lse` or a state
  score,         // a score, before the softmax
  accumulator,   // a sum while it is being formed, and plain arithmetic
  state,         // a running state, after each token
  tanh,          // the result of tanh
  intermediate,  // any other tensor between two steps
};

inline constexpr size_t kRoleCount = 8;

// A contract applied to one storage type.
struct Precision {
  DType storage;
  std::array<Format, kRoleCount> formats;

  const Format& operator[](Role role) const { return formats[static_cast<size_t>(role)]; }
  bool operator==(const Precision&) const = default;
};

class Contract {
 public:
  // A name, then overrides by role: "strict,state=bf16" or "fused,tanh=1e-3".
  static Contract parse(std::string_view text);

  static Contract strict() { return parse("strict"); }
  static Contract fused() { return parse("fused"); }

  // The named contracts that differ for a storage type, tightest first.
  static std::vector<Contract> ladder(DType storage);

  const std::string& name() const { return name_; }
  Precision for_storage(DType storage) const;

 private:
  std::string name_;
  std::string base_;
  std::vector<std::pair<Role, Format>> overrides_;
};

}  // namespace attncheck
