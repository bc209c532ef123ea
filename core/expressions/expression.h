// A score_mod or a mask_mod as a list of typed operations. docs/score-mod.md has the language.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/expressions/captured.h"

namespace attncheck::expressions {

enum class Op : uint8_t {
  number,
  variable,
  lookup,
  convert,  // to a real number, which a kernel may round to the step's format
  to_integer,
  floor,
  ceil,
  round,
  negate,
  invert,
  abs,
  exp,
  log,
  log2,
  log10,
  sqrt,
  tanh,
  sigmoid,
  sin,
  cos,
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  remainder,
  power,
  minimum,
  maximum,
  bit_and,
  bit_or,
  bit_xor,
  shift_left,
  shift_right,
  less,
  less_equal,
  equal,
  where,
};

// Each takes in the one before it.
enum class Type : uint8_t { boolean, integer, real };

// The first four index a Position.
enum Variable : uint8_t { kItem, kHead, kQuery, kKey, kScore };
inline constexpr std::array kVariableNames = {"b", "h", "q_idx", "kv_idx", "score"};
using Position = std::array<int64_t, 4>;

// Up to here, a double holds every integer.
inline constexpr double kLargestInteger = 0x1p53;

struct Step {
  Op op;
  Type type = Type::real;
  std::vector<int> operands = {};  // earlier steps
  DType format = DType::f32;       // of a real number. The score counts as f64
  double number = 0;               // of a literal, or which variable it is
  std::string name = {};           // of a captured tensor
  std::shared_ptr<const CapturedTensor> table = {};
  uint8_t variables = 0;  // a bit for each that it depends on

  bool reads(Variable variable) const { return (variables >> variable & 1) != 0; }

  // Whether no kernel may round it: a given number, or an integer, a truth value or a whole number
  // that follows from the position alone.
  bool is_exact() const;
};

// The operands of a step that is no lookup.
using Operands = std::array<double, 3>;

// A step's value before any rounding. NaN stands for an integer that has none, or is too large.
double apply(const Step& step, const Operands& x);

// The same in the step's own format, as PyTorch has it on the way to an exact step.
double apply_in_format(const Step& step, const Operands& x);

// A negative index counts from the end. It is negative still if it is outside the axis.
int64_t place_along(double index, int64_t size);

// Those that add a step return its number, and refuse operands of the wrong type.
class Expression {
 public:
  int number(double value, Type type);
  int variable(Variable which);
  int lookup(const std::string& name, std::shared_ptr<const CapturedTensor> table,
             const std::vector<int>& indices);
  int convert(int operand, DType format);
  int operation(Op op, std::vector<int> operands);

  const Step& operator[](int step) const { return steps_[step]; }
  int size() const { return static_cast<int>(steps_.size()); }
  bool reads(Variable which) const { return steps_[result].reads(which); }

  // In order: `roots` and all that they need. If `through_exact` is false, an exact step needs
  // nothing.
  std::vector<int> needed_by(const std::vector<int>& roots, bool through_exact) const;

  int result = 0;

 private:
  int push(Step step);
  int promote(Op op, std::vector<int> operands, size_t first, Type least);

  std::vector<Step> steps_;
};

}  // namespace attncheck::expressions
