#include "optimized/loop/mods.h"

#include <cmath>
#include <numbers>

namespace attncheck::loop {
namespace {

using expressions::Op;
using expressions::Step;
using expressions::Type;

Sloped chained(const Sloped& x, double value, double slope) {
  return {value, x.slope == 0 ? 0 : slope * x.slope};
}

Sloped of_one_operand(const Step& step, const Sloped& x) {
  const double v = x.value;
  switch (step.op) {
    case Op::to_integer:
      return {std::trunc(v)};
    case Op::floor:
      return {std::floor(v)};
    case Op::ceil:
      return {std::ceil(v)};
    case Op::round:
      return {std::rint(v)};
    case Op::negate:
      return {-v, -x.slope};
    case Op::invert:
      return {step.type == Type::boolean ? static_cast<double>(v == 0) : -v - 1};
    case Op::abs:
      return chained(x, std::abs(v), v == 0 ? 0 : std::copysign(1.0, v));
    case Op::exp:
      return chained(x, std::exp(v), std::exp(v));
    case Op::log:
      return chained(x, std::log(v), 1 / v);
    case Op::log2:
      return chained(x, std::log2(v), std::numbers::log2e / v);
    case Op::log10:
      return chained(x, std::log10(v), std::numbers::log10e / v);
    case Op::sqrt:
      return chained(x, std::sqrt(v), 0.5 / std::sqrt(v));
    case Op::tanh:
      return chained(x, std::tanh(v), 1 / std::pow(std::cosh(v), 2));
    case Op::sigmoid:
      return chained(x, 1 / (1 + std::exp(-v)), 0.5 / (1 + std::cosh(v)));
    case Op::sin:
      return chained(x, std::sin(v), std::cos(v));
    case Op::cos:
      return chained(x, std::cos(v), -std::sin(v));
    default:
      return x;
  }
}

// With the divisor's sign, as in Python.
double modulo(double a, double b) {
  const double rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

double on_integers(Op op, double a, double b) {
  if (!(std::max(std::abs(a), std::abs(b)) <= expressions::kLargestInteger) || std::isnan(b)) {
    return NAN;
  }
  const int64_t x = std::llround(a);
  const int64_t y = std::llround(b);
  switch (op) {
    case Op::bit_and:
      return static_cast<double>(x & y);
    case Op::bit_or:
      return static_cast<double>(x | y);
    case Op::bit_xor:
      return static_cast<double>(x ^ y);
    default:
      return std::floor(std::scalbln(a, op == Op::shift_left ? y : -y));
  }
}

Sloped of_two_operands(const Step& step, const Sloped& x, const Sloped& y) {
  const double a = x.value;
  const double b = y.value;
  const auto with_slopes = [&](double value, double by_x, double by_y) {
    return Sloped{value, chained(x, value, by_x).slope + chained(y, value, by_y).slope};
  };
  switch (step.op) {
    case Op::add:
      return with_slopes(a + b, 1, 1);
    case Op::subtract:
      return with_slopes(a - b, 1, -1);
    case Op::multiply:
      return with_slopes(a * b, b, a);
    case Op::divide:
      return with_slopes(a / b, 1 / b, -a / b / b);
    case Op::floor_divide:
      return {std::rint((a - modulo(a, b)) / b)};
    case Op::remainder:
      return {modulo(a, b)};
    case Op::power: {
      const double power = std::pow(a, b);
      return with_slopes(step.type == Type::integer ? std::trunc(power) : power,
                         b * std::pow(a, b - 1), power * std::log(a));
    }
    case Op::minimum:
      return b < a || std::isnan(b) ? y : x;
    case Op::maximum:
      return b > a || std::isnan(b) ? y : x;
    case Op::less:
      return {static_cast<double>(a < b)};
    case Op::less_equal:
      return {static_cast<double>(a <= b)};
    case Op::equal:
      return {static_cast<double>(a == b)};
    default:
      return {on_integers(step.op, a, b)};
  }
}

// NaN outside the tensor, where a step that the result does not need may read.
double element_at(const Step& step, const std::vector<Sloped>& values) {
  const Shape& shape = step.table->tensor.shape();
  double place = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto size = static_cast<double>(shape[axis]);
    const double given = values[step.operands[axis]].value;
    const double index = given < 0 ? given + size : given;
    if (!(index >= 0 && index < size)) {
      return NAN;
    }
    place = place * size + index;
  }
  return step.table->values[static_cast<size_t>(place)];
}

Sloped run_steps(const expressions::Expression& expression, const expressions::Position& position,
                 double score, DType type) {
  thread_local std::vector<Sloped> values;
  values.resize(expression.size());
  for (int number = 0; number <= expression.result; ++number) {
    const Step& step = expression[number];
    const auto operand = [&](int n) { return values[step.operands[n]]; };
    Sloped& result = values[number];
    if (step.op == Op::number || step.op == Op::lookup) {
      result = {step.op == Op::number ? step.number : element_at(step, values)};
      continue;
    }
    if (step.op == Op::variable) {
      result = step.reads(expressions::kScore)
                   ? Sloped{score, 1}
                   : Sloped{static_cast<double>(position[static_cast<size_t>(step.number)])};
    } else if (step.op == Op::where) {
      result = operand(operand(0).value != 0 ? 1 : 2);
    } else {
      result = step.operands.size() == 1 ? of_one_operand(step, operand(0))
                                         : of_two_operands(step, operand(0), operand(1));
    }
    if (step.type == Type::real) {
      const bool is_score = step.reads(expressions::kScore) && step.format == DType::f64;
      const DType held = is_score ? type : step.format;
      result = {round_to(held, result.value), round_to(held, result.slope)};
    }
  }
  return values[expression.result];
}

}  // namespace

bool HeadMods::hides(int64_t query, int64_t key) const {
  return hides_keys() && run_steps(*mods->mask, {item, head, query, key}, 0, DType::f64).value == 0;
}

Sloped HeadMods::modify(int64_t query, int64_t key, double score, DType type) const {
  const auto at = [&](double x) {
    return run_steps(*mods->score, {item, head, query, key}, x, type);
  };
  // NaN in a key that −∞ is added to must not show.
  return !std::isfinite(score) && at(0).value == -INFINITY ? Sloped{-INFINITY} : at(score);
}

}  // namespace attncheck::loop
