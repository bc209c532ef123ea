#include "core/expressions/expression.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace attncheck::expressions {
namespace {

bool makes_whole_numbers(Op op) {
  return op == Op::to_integer || op == Op::floor || op == Op::ceil || op == Op::round ||
         op == Op::floor_divide || op == Op::remainder;
}

double on_bits(Op op, double a, double b) {
  if (!(std::abs(a) <= kLargestInteger && std::abs(b) <= kLargestInteger)) {
    return NAN;
  }
  const auto x = static_cast<int64_t>(a);
  const auto y = static_cast<int64_t>(b);
  return static_cast<double>(op == Op::bit_and ? x & y : op == Op::bit_or ? x | y : x ^ y);
}

double divided_down(const Step& step, double a, double b) {
  return step.type == Type::integer && b == 0 ? NAN : std::floor(a / b);
}

double of_two(const Step& step, double a, double b) {
  switch (step.op) {
    case Op::add:
      return a + b;
    case Op::subtract:
      return a - b;
    case Op::multiply:
      return a * b;
    case Op::divide:
      return a / b;
    case Op::floor_divide:
      return divided_down(step, a, b);
    case Op::remainder:
      return a - b * divided_down(step, a, b);
    case Op::power:
      return step.type == Type::integer ? std::trunc(std::pow(a, b)) : std::pow(a, b);
    case Op::minimum:
      return a < b || std::isnan(a) ? a : b;
    case Op::maximum:
      return a > b || std::isnan(a) ? a : b;
    case Op::shift_left:
      return std::floor(a * std::exp2(b));
    case Op::shift_right:
      return std::floor(a / std::exp2(b));
    case Op::less:
      return a < b ? 1 : 0;
    case Op::less_equal:
      return a <= b ? 1 : 0;
    case Op::equal:
      return a == b ? 1 : 0;
    default:
      return on_bits(step.op, a, b);
  }
}

}  // namespace

bool Step::is_exact() const {
  return !reads(kScore) &&
         (type != Type::real || op == Op::number || op == Op::lookup || makes_whole_numbers(op));
}

double apply(const Step& step, const Operands& x) {
  switch (step.op) {
    case Op::number:
      return step.number;
    case Op::convert:
      return x[0];
    case Op::to_integer:
      return std::trunc(x[0]);
    case Op::floor:
      return std::floor(x[0]);
    case Op::ceil:
      return std::ceil(x[0]);
    case Op::round:
      return std::nearbyint(x[0]);
    case Op::negate:
      return -x[0];
    case Op::invert:
      return step.type == Type::boolean ? 1 - x[0] : -1 - x[0];
    case Op::abs:
      return std::abs(x[0]);
    case Op::exp:
      return std::exp(x[0]);
    case Op::log:
      return std::log(x[0]);
    case Op::log2:
      return std::log2(x[0]);
    case Op::log10:
      return std::log10(x[0]);
    case Op::sqrt:
      return std::sqrt(x[0]);
    case Op::tanh:
      return std::tanh(x[0]);
    case Op::sigmoid:
      return 1 / (1 + std::exp(-x[0]));
    case Op::sin:
      return std::sin(x[0]);
    case Op::cos:
      return std::cos(x[0]);
    case Op::where:
      return x[0] != 0 ? x[1] : x[2];
    default:
      return of_two(step, x[0], x[1]);
  }
}

double apply_in_format(const Step& step, const Operands& x) {
  const double value = apply(step, x);
  return step.type == Type::real && step.op != Op::number ? round_to(step.format, value) : value;
}

int64_t place_along(double index, int64_t size) {
  const auto end = static_cast<double>(size);
  if (!(index >= -end && index < end)) {
    return -1;
  }
  return static_cast<int64_t>(index < 0 ? index + end : index);
}

int Expression::push(Step step) {
  for (const int operand : step.operands) {
    step.variables |= steps_[operand].variables;
  }
  steps_.push_back(std::move(step));
  return size() - 1;
}

int Expression::number(double value, Type type) {
  return push({.op = Op::number, .type = type, .number = value});
}

int Expression::variable(Variable which) {
  return push({.op = Op::variable,
               .type = which == kScore ? Type::real : Type::integer,
               .format = DType::f64,
               .number = static_cast<double>(which),
               .variables = static_cast<uint8_t>(1U << which)});
}

int Expression::lookup(const std::string& name, std::shared_ptr<const CapturedTensor> table,
                       const std::vector<int>& indices) {
  const Tensor& tensor = table->tensor;
  if (std::ssize(indices) != tensor.rank()) {
    refuse("'{}' has the shape {}, so it takes {} indices and not {}", name,
           to_string(tensor.shape()), tensor.rank(), indices.size());
  }
  if (std::ranges::any_of(indices, [&](int i) { return steps_[i].type != Type::integer; })) {
    refuse("an index of '{}' is no integer", name);
  }
  const DType dtype = tensor.dtype();
  const Type other = dtype == DType::boolean ? Type::boolean : Type::integer;
  return push({.op = Op::lookup,
               .type = is_float(dtype) ? Type::real : other,
               .operands = indices,
               .format = dtype == DType::f64 ? DType::f64 : DType::f32,
               .name = name,
               .table = std::move(table)});
}

int Expression::convert(int operand, DType format) {
  return push({.op = Op::convert, .operands = {operand}, .format = format});
}

// As in PyTorch, the operands from `first` on take the widest of their types.
int Expression::promote(Op op, std::vector<int> operands, size_t first, Type least) {
  Step step{.op = op, .type = least};
  for (size_t i = 0; i < operands.size(); ++i) {
    const Step& operand = steps_[operands[i]];
    step.type = i < first ? step.type : std::max(step.type, operand.type);
    if (operand.type == Type::real && operand.format == DType::f64) {
      step.format = DType::f64;
    }
    step.variables |= operand.variables;
  }
  // A number that depends on the score is not exact, and so it is real.
  if (step.reads(kScore) && step.type == Type::integer) {
    step.type = Type::real;
  }
  for (size_t i = first; i < operands.size() && step.type == Type::real; ++i) {
    if (steps_[operands[i]].type != Type::real || steps_[operands[i]].op == Op::number) {
      operands[i] = convert(operands[i], step.format);
    }
  }
  step.operands = std::move(operands);
  return push(std::move(step));
}

int Expression::operation(Op op, std::vector<int> operands) {
  const Step first = steps_[operands[0]];
  const bool has_real =
      std::ranges::any_of(operands, [&](int i) { return steps_[i].type == Type::real; });
  const bool has_score =
      std::ranges::any_of(operands, [&](int i) { return steps_[i].reads(kScore); });
  if (op == Op::negate && first.op == Op::number) {
    return number(-first.number, std::max(first.type, Type::integer));
  }
  if (op == Op::to_integer && first.type == Type::boolean && has_score) {
    return convert(operands[0], DType::f64);
  }
  if (has_score && (makes_whole_numbers(op) || op == Op::shift_left || op == Op::shift_right)) {
    refuse("it takes numbers that follow from the position, and none that depends on the score");
  }
  switch (op) {
    case Op::to_integer:
      return push({.op = op, .type = Type::integer, .operands = operands});
    case Op::invert:
    case Op::bit_and:
    case Op::bit_or:
    case Op::bit_xor:
    case Op::shift_left:
    case Op::shift_right: {
      const bool shifts = op == Op::shift_left || op == Op::shift_right;
      const int step = promote(op, operands, 0, shifts ? Type::integer : Type::boolean);
      if (has_real || steps_[step].type == Type::real) {
        refuse("it takes integers or truth values, and no real number");
      }
      return step;
    }
    case Op::less:
    case Op::less_equal:
    case Op::equal: {
      const int step = promote(op, operands, 0, Type::integer);
      steps_[step].type = Type::boolean;
      return step;
    }
    case Op::where:
      if (first.type != Type::boolean) {
        refuse("its condition is no truth value");
      }
      return promote(op, operands, 1, Type::boolean);
    case Op::exp:
    case Op::log:
    case Op::log2:
    case Op::log10:
    case Op::sqrt:
    case Op::tanh:
    case Op::sigmoid:
    case Op::sin:
    case Op::cos:
    case Op::divide:
      return promote(op, operands, 0, Type::real);
    default:
      return promote(op, operands, 0, Type::integer);
  }
}

std::vector<int> Expression::needed_by(const std::vector<int>& roots, bool through_exact) const {
  std::vector<bool> needed(steps_.size());
  for (const int root : roots) {
    needed[root] = true;
  }
  std::vector<int> order;
  for (int step = size() - 1; step >= 0; --step) {
    if (!needed[step]) {
      continue;
    }
    order.push_back(step);
    for (const int operand : steps_[step].operands) {
      needed[operand] = needed[operand] || through_exact || !steps_[step].is_exact();
    }
  }
  std::ranges::reverse(order);
  return order;
}

}  // namespace attncheck::expressions
