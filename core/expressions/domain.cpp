#include "core/expressions/domain.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace attncheck::expressions {
namespace {

// Steps over intervals: under half a second. T5's buckets need this many at 30,000 tokens, where
// most expressions need one box.
constexpr int64_t kMostWork = int64_t{1} << 22;

struct Interval {
  double least;
  double most;

  // Also for NaN.
  bool is_point() const { return !(least < most); }
  bool holds(double x) const { return least <= x && x <= most; }
  double size() const { return std::max(-least, most); }
};

constexpr Interval kEverything = {-INFINITY, INFINITY};

Interval hull(Interval a, Interval b) {
  if (std::isnan(a.least) || std::isnan(b.least)) {
    return kEverything;
  }
  return {std::min(a.least, b.least), std::max(a.most, b.most)};
}

// For a step that is monotone in each operand, as its rounding is.
Interval at_corners(const Step& step, Interval a, Interval b) {
  const auto along = [&](double x) {
    const double first = apply_in_format(step, {x, b.least});
    const double second = b.is_point() ? first : apply_in_format(step, {x, b.most});
    return hull({first, first}, {second, second});
  };
  return hull(along(a.least), along(a.most));
}

Interval of_bits(const Step& step, Interval a, Interval b) {
  if (step.type == Type::boolean) {
    return step.op == Op::bit_xor ? Interval{0, 1} : at_corners(step, a, b);
  }
  if (step.op == Op::bit_and && (a.least >= 0 || b.least >= 0)) {
    return {0, std::min(a.least >= 0 ? a.most : INFINITY, b.least >= 0 ? b.most : INFINITY)};
  }
  // The result has no higher bit than its operands.
  const double top = std::exp2(std::ceil(std::log2(std::max(a.size(), b.size()) + 1)));
  return {a.least >= 0 && b.least >= 0 ? 0 : -top, top - 1};
}

// Where some operand is no point.
Interval of_operation(const Step& step, Interval a, Interval b, Interval c) {
  switch (step.op) {
    case Op::abs:
      return hull(at_corners(step, a, b), a.holds(0) ? Interval{0, 0} : at_corners(step, a, b));
    case Op::sin:
    case Op::cos:
      return {-1, 1};
    case Op::divide:
    case Op::floor_divide:
      return b.holds(0) ? kEverything : at_corners(step, a, b);
    case Op::remainder:
      if (b.least <= 0) {
        return kEverything;
      }
      return a.least >= 0 && a.most < b.least
                 ? a
                 : Interval{0, b.most - (step.type == Type::integer ? 1 : 0)};
    case Op::power:
      if (a.least >= 0) {
        return at_corners(step, a, b);
      }
      return b.is_point() && b.least > 0 && b.least == std::floor(b.least)
                 ? hull(at_corners(step, a, b), {0, 0})
                 : kEverything;
    case Op::bit_and:
    case Op::bit_or:
    case Op::bit_xor:
      return of_bits(step, a, b);
    case Op::equal:
      return {0, a.most < b.least || b.most < a.least ? 0.0 : 1.0};
    case Op::where:
      if (a.is_point()) {
        return a.least != 0 ? b : c;
      }
      return hull(b, c);
    default:
      return at_corners(step, a, b);
  }
}

bool can_grow_fast(Op op) {
  return op == Op::multiply || op == Op::power || op == Op::shift_left;
}

bool can_go_wrong(const Step& step) {
  const bool divides = step.op == Op::floor_divide || step.op == Op::remainder;
  return step.op == Op::lookup ||
         (step.type == Type::integer && (divides || can_grow_fast(step.op)));
}

class Surveyor {
 public:
  Surveyor(const Expression& expression, NegativeIndex negative)
      : expression_(expression), negative_(negative), ranges_(expression.size()) {
    std::vector<int> risky = expression.needed_by({expression.result}, /*through_exact=*/true);
    std::erase_if(risky, [&](int step) { return !can_go_wrong(expression[step]); });
    order_ = expression.needed_by(risky, /*through_exact=*/true);
  }

  Survey run(const Box& whole) {
    std::vector<Box> open = {whole};
    for (int64_t work = 0; !open.empty(); work += std::ssize(order_)) {
      if (work > kMostWork) {
        return {.gap = std::nullopt, .is_complete = false};
      }
      const Box box = open.back();
      open.pop_back();
      const auto doubted = first_in_doubt(box);
      if (!doubted) {
        continue;
      }
      const Variable axis = longest_side(box, expression_[*doubted]);
      if (axis == kScore) {
        return {fmt::format("at {}, {}", describe_position(box.first), complaint(*doubted))};
      }
      const int64_t middle = box.first[axis] + (box.last[axis] - box.first[axis]) / 2;
      open.push_back(box);
      open.back().first[axis] = middle + 1;
      open.push_back(box);
      open.back().last[axis] = middle;
    }
    return {};
  }

 private:
  // Of those that the step reads. kScore if all of them are single positions.
  static Variable longest_side(const Box& box, const Step& step) {
    Variable longest = kScore;
    int64_t length = 0;
    for (const Variable axis : {kItem, kHead, kQuery, kKey}) {
      if (step.reads(axis) && box.last[axis] - box.first[axis] > length) {
        length = box.last[axis] - box.first[axis];
        longest = axis;
      }
    }
    return longest;
  }

  std::optional<int> first_in_doubt(const Box& box) {
    for (const int at : order_) {
      const Step& step = expression_[at];
      if (step.op == Op::lookup && axis_in_doubt(step)) {
        return at;
      }
      const Interval range = ranges_[at] = range_of(step, box);
      if (step.op == Op::lookup || !can_go_wrong(step)) {
        continue;
      }
      // An integer that was made from an infinite number is garbage, which where() may discard.
      const bool is_garbage = range.is_point() && !std::isfinite(ranges_[step.operands[0]].size() +
                                                                 ranges_[step.operands[1]].size());
      if (can_grow_fast(step.op) ? range.size() >= kLargestInteger && !is_garbage
                                 : ranges_[step.operands[1]].holds(0)) {
        return at;
      }
    }
    return std::nullopt;
  }

  std::optional<int> axis_in_doubt(const Step& lookup) const {
    for (int axis = 0; axis < std::ssize(lookup.operands); ++axis) {
      const Interval index = ranges_[lookup.operands[axis]];
      const int64_t size = lookup.table->tensor.dim(axis);
      if (place_along(index.least, size) < 0 || place_along(index.most, size) < 0 ||
          (negative_ == NegativeIndex::is_outside && index.least < 0)) {
        return axis;
      }
    }
    return std::nullopt;
  }

  Interval range_of(const Step& step, const Box& box) const {
    if (step.op == Op::variable) {
      const auto axis = static_cast<size_t>(step.number);
      return {static_cast<double>(box.first[axis]), static_cast<double>(box.last[axis])};
    }
    const bool has_points = std::ranges::all_of(
        step.operands, [&](int operand) { return ranges_[operand].is_point(); });
    if (step.op == Op::lookup) {
      return has_points ? element_of(step) : Interval{step.table->least, step.table->most};
    }
    std::array<Interval, 3> x = {};
    std::ranges::transform(step.operands, x.begin(), [&](int operand) { return ranges_[operand]; });
    if (!has_points) {
      return of_operation(step, x[0], x[1], x[2]);
    }
    const double value = apply_in_format(step, {x[0].least, x[1].least, x[2].least});
    return {value, value};
  }

  Interval element_of(const Step& lookup) const {
    int64_t place = 0;
    for (int axis = 0; axis < std::ssize(lookup.operands); ++axis) {
      const int64_t size = lookup.table->tensor.dim(axis);
      place = place * size + place_along(ranges_[lookup.operands[axis]].least, size);
    }
    return {lookup.table->values[place], lookup.table->values[place]};
  }

  std::string complaint(int at) const {
    const Step& step = expression_[at];
    if (step.op != Op::lookup) {
      return can_grow_fast(step.op) ? "an integer reaches 2^53" : "an integer is divided by 0";
    }
    const int axis = axis_in_doubt(step).value();
    return fmt::format("the index {} is outside axis {} of '{}' {}",
                       ranges_[step.operands[axis]].least, axis, step.name,
                       to_string(step.table->tensor.shape()));
  }

  const Expression& expression_;
  NegativeIndex negative_;
  std::vector<Interval> ranges_;
  std::vector<int> order_;  // the steps that can go wrong, and what they need
};

}  // namespace

Survey survey(const Expression& expression, const Box& box, NegativeIndex negative) {
  for (size_t axis = 0; axis < box.first.size(); ++axis) {
    if (box.last[axis] < box.first[axis]) {
      return {};
    }
  }
  return Surveyor(expression, negative).run(box);
}

std::string describe_position(const Position& position) {
  Names items;
  for (size_t axis = 0; axis < position.size(); ++axis) {
    items.push_back(fmt::format("{}={}", kVariableNames[axis], position[axis]));
  }
  return join(items, " ");
}

}  // namespace attncheck::expressions
