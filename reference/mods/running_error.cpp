#include "reference/mods/running_error.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

namespace attncheck::reference {
namespace {

using expressions::Op;
using expressions::Step;
using expressions::Type;
using RoundedOperands = std::array<Rounded, 3>;

// 0·∞ is 0 here: an exact operand passes on no error, however steep the step is.
double times(double a, double b) {
  return a == 0 || b == 0 ? 0 : a * b;
}

// The steepest that a step is in each operand, anywhere within their errors, and the error that it
// adds in units of plain arithmetic.
struct Sensitivity {
  double first;
  double second;
  double own;
};

// A GPU forms x^y as exp2(y·log2(x)).
Sensitivity of_power(const Rounded& x, const Rounded& y, double size) {
  const double nearest = std::max(std::abs(x.value) - x.error, 0.0);
  const double farthest = std::abs(x.value) + x.error;
  const double log_size = size == 0 ? 0 : std::abs(std::log(std::abs(x.value)));
  const double own = times(size, kFew + times(std::abs(y.value), log_size + 1));
  if (x.error == 0) {
    return {0, times(size * log_size, std::exp(times(y.error, log_size))), own};
  }
  double steepest = 0;
  for (const double base : {nearest, farthest}) {
    for (const double exponent : {y.value - y.error, y.value + y.error}) {
      steepest = std::max(steepest, times(std::abs(exponent), std::pow(base, exponent - 1)));
    }
  }
  return {steepest, times(size * log_size, std::exp(times(y.error, log_size))), own};
}

// Functions get the error of a GPU's fast forms, which is absolute near the zeros of log, tanh, sin
// and cos. An argument that is scaled for exp2, or reduced by 2π, is rounded once more.
Sensitivity sensitivity(Op op, const Rounded& a, const Rounded& b, double size) {
  const double x = std::abs(a.value);
  const double nearest = std::max(x - a.error, 0.0);
  switch (op) {
    case Op::add:
    case Op::subtract:
      return {1, 1, size};
    case Op::multiply:
      return {std::abs(b.value) + b.error, x, size};
    case Op::divide: {
      const double divisor = std::max(std::abs(b.value) - b.error, 0.0);
      // It may be a product with a rounded reciprocal.
      return {1 / divisor, divisor == 0 ? INFINITY : size / divisor, 2 * size};
    }
    case Op::power:
      return of_power(a, b, size);
    case Op::exp:
      return {std::exp(a.value + a.error), 0, times(size, kFew + x)};
    case Op::log:
    case Op::log2:
    case Op::log10:
      return {(op == Op::log2 ? std::numbers::log2e : 1) / nearest, 0, kFew * (size + 1)};
    case Op::sqrt:
      // Near 0, the root moves by no more than the root of the error.
      return {1 / std::max(size + std::sqrt(nearest), std::sqrt(a.error)), 0, 2 * size};
    case Op::tanh:
      return {std::min(4 * std::exp(-2 * nearest), 1.0), 0, kFew};
    case Op::sigmoid:
      return {std::min(std::exp(-nearest), 0.25), 0, kFew};
    case Op::sin:
    case Op::cos:
      return {1, 0, kFew + x};
    default:
      return {1, 0, 0};
  }
}

// One step's arithmetic.
class StepRule {
 public:
  StepRule(const Step& step, const StepRounding& rounding) : step_(step), rounding_(rounding) {
    if (step.type != Type::real || rounding.plain == 0) {
      return;
    }
    // Doubled, as the accumulator's is. Terms that follow from the position are the same for many
    // pairs, so their roundings do not average out.
    const Format format = format_of(step.format);
    plain_ = std::max(rounding.plain, 2 * format.unit);
    tiny_ = std::max(rounding.tiny, format.tiny);
    largest_ = std::min(rounding.largest, format.largest);
    // A double has 53 bits, and a format whose unit is 2^-p has p.
    const int spare_bits = 53 + std::ilogb(std::max(plain_ / 2, rounding.stored));
    spare_ = (uint64_t{1} << std::clamp(spare_bits, 0, 52)) - 1;
  }

  Rounded operator()(const RoundedOperands& x) const {
    const double value = apply(step_, {x[0].value, x[1].value, x[2].value});
    switch (step_.op) {
      case Op::where:
        return selected(value, x);
      case Op::minimum:
      case Op::maximum:
        return extreme(value, x[0], x[1]);
      case Op::less:
      case Op::less_equal:
      case Op::equal:
        return truth(value, are_close(x[0], x[1]));
      case Op::invert:
      case Op::bit_and:
      case Op::bit_or:
      case Op::bit_xor:
        return truth(value, may_flip(value, x[0], x[1]));
      default:
        return std::isinf(value) ? infinite(value, x[0], x[1]) : computed(value, x[0], x[1]);
    }
  }

 private:
  // A tie counts, since libraries disagree on the slope at a kink.
  static bool are_close(const Rounded& a, const Rounded& b) {
    const double distance = std::abs(a.value - b.value);
    return std::isnan(distance) ? a.value != b.value || a.error + b.error > 0
                                : distance <= a.error + b.error;
  }

  static Rounded truth(double value, bool may_differ) {
    return {value, may_differ ? 1.0 : 0.0, may_differ ? 1.0 : 0.0};
  }

  bool may_flip(double value, const Rounded& a, const Rounded& b) const {
    const double other_a = a.error > 0 ? 1 - a.value : a.value;
    const double other_b = b.error > 0 ? 1 - b.value : b.value;
    return apply(step_, {other_a, b.value}) != value || apply(step_, {a.value, other_b}) != value ||
           apply(step_, {other_a, other_b}) != value;
  }

  static Rounded selected(double value, const RoundedOperands& x) {
    const Rounded& taken = x[0].value != 0 ? x[1] : x[2];
    const Rounded& other = x[0].value != 0 ? x[2] : x[1];
    if (x[0].error == 0) {
      return taken;
    }
    const double jump = other.value == value ? 0 : std::abs(other.value - value);
    if (std::isnan(jump)) {
      return {value, INFINITY, INFINITY};
    }
    return {value, std::max(taken.error, jump + other.error),
            std::max(taken.sigma, jump + other.sigma)};
  }

  static Rounded extreme(double value, const Rounded& a, const Rounded& b) {
    if (are_close(a, b)) {
      return {value, std::max(a.error, b.error), std::max(a.sigma, b.sigma)};
    }
    return value == a.value ? a : b;
  }

  // It is sure if no operand can change its sign, or if an infinite one outweighs the other.
  Rounded infinite(double value, const Rounded& a, const Rounded& b) const {
    const auto keeps_sign = [](const Rounded& x) {
      return x.error == 0 || x.error < std::abs(x.value);
    };
    const auto outweighs = [](const Rounded& x) { return std::isinf(x.value) && x.error == 0; };
    const bool is_sum = step_.op == Op::add || step_.op == Op::subtract;
    const bool is_sure =
        (is_sum && (outweighs(a) || outweighs(b))) || (keeps_sign(a) && keeps_sign(b));
    return {value, is_sure ? 0 : INFINITY, is_sure ? 0 : INFINITY};
  }

  double own_error(double value, const Rounded& a, double in_plain_units) const {
    const double size = std::abs(value);
    const double underflow = size * plain_ < tiny_ ? std::min(size, tiny_) : 0;
    if (step_.op == Op::convert) {
      const bool fits = a.error == 0 && (std::bit_cast<uint64_t>(value) & spare_) == 0;
      return (fits ? 0 : std::max(plain_, rounding_.stored) * size) + underflow;
    }
    if (in_plain_units == 0) {
      return 0;
    }
    // A sigmoid may be formed as (1 + tanh(x/2))/2.
    const double from_tanh = step_.op == Op::tanh ? size : step_.op == Op::sigmoid ? 0.5 : 0;
    return plain_ * in_plain_units + rounding_.stored * size + rounding_.tanh * from_tanh +
           underflow;
  }

  Rounded computed(double value, const Rounded& a, const Rounded& b) const {
    const Sensitivity by = sensitivity(step_.op, a, b, std::abs(value));
    const double own = own_error(value, a, by.own);
    const double error = times(by.first, a.error) + times(by.second, b.error) + own;
    if (std::isnan(error) || !(std::abs(value) <= largest_)) {
      return {value, INFINITY, INFINITY};
    }
    // Both operands may come from the score, so their errors add up in full.
    const double passed = times(by.first, a.sigma) + times(by.second, b.sigma);
    return {value, error, std::min(std::sqrt(square(passed) + rounding_variance(own)), error)};
  }

  const Step& step_;
  const StepRounding& rounding_;
  double plain_ = 0;
  double tiny_ = 0;
  double largest_ = INFINITY;
  uint64_t spare_ = 0;  // the bits of a double that the format lacks
};

}  // namespace

StepRounding::StepRounding(const ErrorModel& model)
    : plain(model.a),
      stored(model.unit(Role::score)),
      tanh(model.unit(Role::tanh)),
      tiny(model.format(Role::accumulator).tiny),
      largest(model.format(Role::accumulator).largest) {}

RunningError::RunningError(const expressions::Expression& expression, const std::vector<int>& roots,
                           const StepRounding& rounding)
    : expression_(expression),
      order_(expression.needed_by(roots, /*through_exact=*/false)),
      rounding_(rounding),
      exact_(expression, roots),
      values_(expression) {}

void RunningError::evaluate(const expressions::Position& first, std::span<const Rounded> scores) {
  if (scores.empty()) {
    return;
  }
  exact_.evaluate(first, std::ssize(scores));
  for (const int number : order_) {
    const Step& step = expression_[number];
    std::vector<Rounded>& values = values_.to_fill(number, std::ssize(scores));
    if (step.is_exact()) {
      for (int64_t key = 0; key < std::ssize(values); ++key) {
        values[key] = {exact_.at(number, key)};
      }
    } else if (step.op == Op::variable) {
      std::ranges::copy(scores, values.begin());
    } else {
      const StepRule rule(step, rounding_);
      RoundedOperands x = {};
      for (int64_t key = 0; key < std::ssize(values); ++key) {
        for (size_t i = 0; i < step.operands.size(); ++i) {
          x[i] = at(step.operands[i], key);
        }
        values[key] = rule(x);
      }
    }
  }
}

bool rounds_coarsely(const expressions::Expression& expression, const ErrorModel& model) {
  const auto is_coarse = [&](int number) {
    const Step& step = expression[number];
    const bool has_tanh = step.op == Op::tanh || step.op == Op::sigmoid;
    return step.type == Type::real && !step.is_exact() &&
           (format_of(step.format).unit > model.u || (has_tanh && model.unit(Role::tanh) > 0));
  };
  return std::ranges::any_of(expression.needed_by({expression.result}, /*through_exact=*/false),
                             is_coarse);
}

}  // namespace attncheck::reference
