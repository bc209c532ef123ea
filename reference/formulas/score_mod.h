// score_mod in the formula's own number type.
#pragma once

#include <limits>
#include <stdexcept>

#include "reference/formulas/common.h"
#include "reference/mods/exact_steps.h"

namespace attncheck::reference {

template <class T>
bool is_unordered(const T& x) {
  return !(x <= 0) && !(x > 0);  // NOLINT(misc-redundant-expression): true of NaN
}

// Past 100, tanh is 1 to 86 digits, and Boost's would overflow.
template <class T>
T bounded_tanh(const T& x) {
  return abs(x) > 100 ? T(x > 0 ? 1 : -1) : T(tanh(x));
}

template <class T>
T real_power(const T& x, const T& y) {
  if (y == 0 || y == 1) {
    return y == 0 ? T(1) : x;
  }
  if (x == 0) {
    return y > 0 ? T(0) : std::numeric_limits<T>::infinity();
  }
  if (!(x < 0)) {
    return exp(y * log(x));
  }
  // A negative base needs a whole exponent, and those in use are small.
  constexpr int kLargestExponent = 64;
  for (int n = 1; n <= kLargestExponent; ++n) {
    if (abs(y) == n) {
      return T(n % 2 == 0 ? 1 : -1) * exp(y * log(-x));
    }
  }
  return T(NAN);
}

// Truth values are 0 and 1. A comparison with NaN is NaN, so that a NaN score always shows.
template <class T>
T inexact_step(expressions::Op op, const T& a, const T& b, const T& c) {
  using expressions::Op;
  const auto truth = [&](bool holds) {
    return is_unordered(a) || is_unordered(b) ? T(NAN) : T(holds ? 1 : 0);
  };
  switch (op) {
    case Op::convert:
      return a;
    case Op::negate:
      return -a;
    case Op::abs:
      return abs(a);
    case Op::exp:
      return exp(a);
    case Op::log:
      return log(a);
    case Op::log2:
      return log(a) / log(T(2));
    case Op::log10:
      return log(a) / log(T(10));
    case Op::sqrt:
      return sqrt(a);
    case Op::tanh:
      return bounded_tanh(a);
    case Op::sigmoid:
      // exp(−|a|) cannot overflow, and neither can its derivative.
      return a < 0 ? T(exp(a) / (1 + exp(a))) : T(1 / (1 + exp(-a)));
    case Op::sin:
      return sin(a);
    case Op::cos:
      return cos(a);
    case Op::add:
      return a + b;
    case Op::subtract:
      return a - b;
    case Op::multiply:
      return a * b;
    case Op::divide:
      return a / b;
    case Op::power:
      return real_power(a, b);
    case Op::minimum:
      return a < b || is_unordered(a) ? a : b;
    case Op::maximum:
      return a > b || is_unordered(a) ? a : b;
    case Op::less:
      return truth(a < b);
    case Op::less_equal:
      return truth(a <= b);
    case Op::equal:
      return truth(a == b);
    case Op::invert:
      return 1 - a;
    case Op::bit_and:
      return truth(a != 0 && b != 0);
    case Op::bit_or:
      return truth(a != 0 || b != 0);
    case Op::bit_xor:
      return truth(a != b);
    case Op::where:
      return is_unordered(a) ? a : a != 0 ? b : c;
    default:
      throw std::logic_error("this step is exact");
  }
}

// t_ij = score_mod(t_ij, b, h, i, j) where key j is visible. A result of −∞ hides it.
template <class T>
void modify_scores(const expressions::Expression& score_mod, expressions::Position first,
                   Matrix<T>& t, Mask& visible) {
  const std::vector<int> order = score_mod.needed_by({score_mod.result}, /*through_exact=*/false);
  ExactSteps exact(score_mod, {score_mod.result});
  std::vector<T> values(score_mod.size());
  for (Index i = 0; i < t.rows(); ++i, ++first[expressions::kQuery]) {
    exact.evaluate(first, t.cols());
    bool row_has_begun = false;
    for (Index j = 0; j < t.cols(); ++j) {
      if (!visible(i, j)) {
        continue;
      }
      for (const int number : order) {
        const expressions::Step& step = score_mod[number];
        const auto operand = [&](size_t n) -> const T& {
          return values[step.operands[std::min(n, step.operands.size() - 1)]];
        };
        if (row_has_begun && !step.reads(expressions::kKey) && !step.reads(expressions::kScore)) {
          continue;
        }
        if (step.is_exact()) {
          values[number] = T(exact.at(number, j));
        } else if (step.op == expressions::Op::variable) {
          values[number] = t(i, j);
        } else {
          values[number] = inexact_step<T>(step.op, operand(0), operand(1), operand(2));
        }
      }
      row_has_begun = true;
      t(i, j) = values[score_mod.result];
      visible(i, j) = t(i, j) != -std::numeric_limits<T>::infinity();
    }
  }
}

}  // namespace attncheck::reference
