#include "reference/mods/slope.h"

#include <numbers>
#include <stdexcept>

namespace attncheck::reference {
namespace {

using expressions::Op;
using expressions::Step;
using expressions::Type;

class Differentiator {
 public:
  explicit Differentiator(expressions::Expression& expression)
      : expression_(expression), slopes_(expression.size(), zero_) {}

  int run() {
    for (const int number : expression_.needed_by({expression_.result}, /*through_exact=*/false)) {
      if (expression_[number].type == Type::real &&
          expression_[number].reads(expressions::kScore)) {
        slopes_[number] = slope_of(number);
      }
    }
    return slopes_[expression_.result];
  }

 private:
  int constant(double value) {
    return expression_.convert(expression_.number(value, Type::real), DType::f64);
  }
  int make(Op op, const std::vector<int>& operands) { return expression_.operation(op, operands); }

  // These leave out what is 0 or 1, and so neither rounds nor meets an infinite factor.
  int sum(int a, int b) { return a == zero_ ? b : b == zero_ ? a : make(Op::add, {a, b}); }
  int negated(int a) { return a == zero_ ? a : make(Op::negate, {a}); }
  int over(int a, int divisor) { return a == zero_ ? a : make(Op::divide, {a, divisor}); }
  int scaled(int a, int factor) {
    return a == zero_ ? a : a == one_ ? factor : make(Op::multiply, {a, factor});
  }

  int slope_of(int y) {
    // A copy, since new steps move the old ones.
    const Step step = expression_[y];
    if (step.op == Op::variable) {
      return one_;
    }
    const int a = step.operands[0];
    const int b = step.operands.back();
    const int da = slopes_[a];
    const int db = slopes_[b];
    switch (step.op) {
      case Op::convert:
        return da == zero_ ? da : expression_.convert(narrowed(da, step.format), DType::f64);
      case Op::negate:
        return negated(da);
      case Op::abs:
        return make(Op::where, {make(Op::less, {a, zero_}), negated(da), da});
      case Op::exp:
        return scaled(da, y);
      case Op::log:
        return over(da, a);
      case Op::log2:
        return over(da, scaled(a, constant(std::numbers::ln2)));
      case Op::log10:
        return over(da, scaled(a, constant(std::numbers::ln10)));
      case Op::sqrt:
        return over(da, sum(y, y));
      case Op::tanh:
        return scaled(da, make(Op::subtract, {one_, scaled(y, y)}));
      case Op::sigmoid:
        return scaled(da, scaled(y, make(Op::subtract, {one_, y})));
      case Op::sin:
        return scaled(da, make(Op::cos, {a}));
      case Op::cos:
        return negated(scaled(da, make(Op::sin, {a})));
      case Op::add:
        return sum(da, db);
      case Op::subtract:
        return sum(da, negated(db));
      case Op::multiply:
        return sum(scaled(da, b), scaled(db, a));
      case Op::divide:
        return sum(over(da, b), negated(over(scaled(db, y), b)));
      case Op::power:
        return sum(scaled(da, scaled(b, make(Op::power, {a, make(Op::subtract, {b, one_})}))),
                   scaled(db, scaled(y, make(Op::log, {a}))));
      case Op::minimum:
        return make(Op::where, {make(Op::less, {a, b}), da, db});
      case Op::maximum:
        return make(Op::where, {make(Op::less, {a, b}), db, da});
      case Op::where:
        return make(Op::where, {a, slopes_[step.operands[1]], db});
      default:
        throw std::logic_error("this step cannot depend on the score");
    }
  }

  // Where a value is rounded, so is its gradient. The product makes even a slope of 1 inexact.
  int narrowed(int slope, DType format) {
    return format == DType::f64 ? slope
                                : expression_.convert(make(Op::multiply, {slope, one_}), format);
  }

  expressions::Expression& expression_;
  int zero_ = constant(0);
  int one_ = constant(1);
  std::vector<int> slopes_;
};

}  // namespace

Differentiated::Differentiated(const expressions::Expression& score_mod) : expression(score_mod) {
  slope = Differentiator(expression).run();
}

}  // namespace attncheck::reference
