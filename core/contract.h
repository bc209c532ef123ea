// A precision contract says where an implementation may round. See docs/passing.md.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/dtype.h"
#include "core/names.h"
#include "core/quantization.h"

namespace attncheck {

// What one rounding can do to a number.
struct Format {
  std::string name;
  double unit;     // the largest relative error
  double tiny;     // the largest absolute error near zero
  double largest;  // beyond this it overflows
  bool truncates = false;
  bool flushes = false;  // f16 whose subnormals become 0. The budgets always let wider types flush.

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
  exp,           // an exponential in a softmax
  values,        // a softmax's weighted sum of values, while it is being formed
};

inline constexpr size_t kRoleCount = 10;

// A contract applied to one storage type.
struct Precision {
  DType storage;
  std::array<Format, kRoleCount> formats;
  bool truncates_outputs = false;  // those of 16 bits
  bool flushes_f16 = false;        // in inputs and outputs too
  Quantization quantization = {};

  // How an output of this type may be rounded.
  Format of_output(DType dtype) const;

  const Format& operator[](Role role) const { return formats[static_cast<size_t>(role)]; }
  bool operator==(const Precision&) const = default;
};

// One narrow way in which real hardware or a real library rounds more than a contract allows.
struct Relaxation {
  std::string text;         // an item of a contract, for Contract::with
  std::string description;  // follows "it", as in "it flushes f16 subnormals to zero"
};

class Contract {
 public:
  // A name, then relaxations and overrides by role: "strict,state=bf16", "fused,tanh=1e-3" or
  // "eager,flush-f16", and what is quantized: "fp8,prescale=1". Without a name, it is "fused".
  static Contract parse(std::string_view text);

  static Contract strict() { return parse("strict"); }
  static Contract fused() { return parse("fused"); }

  // The named contracts that differ for a storage type, tightest first.
  static std::vector<Contract> ladder(DType storage);

  // The relaxations that change something for a storage type, narrowest first.
  static std::vector<Relaxation> hardware(DType storage);

  // This contract with one more relaxation or override. Its name is an argument for --precision.
  Contract with(std::string_view item) const;
  // With that in place of what it lets a kernel quantize.
  Contract with(const Quantization& allowed) const;

  const std::string& name() const { return name_; }
  const Quantization& quantization() const { return quantization_; }
  Precision for_storage(DType storage) const;

 private:
  std::string name_;
  std::string base_;
  Names relaxations_;
  std::vector<std::pair<Role, Format>> overrides_;
  Quantization quantization_;
};

}  // namespace attncheck
