#include "reference/mods/exact_steps.h"

#include "core/error.h"
#include "core/expressions/domain.h"

namespace attncheck::reference {

using expressions::Op;
using expressions::Position;
using expressions::Step;

ExactSteps::ExactSteps(const expressions::Expression& expression, const std::vector<int>& roots)
    : expression_(expression), values_(expression) {
  std::vector<int> exact = expression.needed_by(roots, /*through_exact=*/false);
  std::erase_if(exact, [&](int step) { return !expression[step].is_exact(); });
  order_ = expression.needed_by(exact, /*through_exact=*/true);
}

double ExactSteps::look_up(const Step& step, const Position& first, int64_t key) const {
  const Shape& shape = step.table->tensor.shape();
  int64_t place = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const double index = at(step.operands[axis], key);
    const int64_t along = expressions::place_along(index, shape[axis]);
    if (along < 0) {
      Position position = first;
      position[expressions::kKey] += key;
      refuse("at {}, the index {} is outside axis {} of the captured tensor '{}' {}",
             expressions::describe_position(position), index, axis, step.name, to_string(shape));
    }
    place = place * shape[axis] + along;
  }
  return step.table->values[place];
}

void ExactSteps::evaluate(const Position& first, int64_t keys) {
  if (keys == 0) {
    return;
  }
  for (const int number : order_) {
    const Step& step = expression_[number];
    std::vector<double>& values = values_.to_fill(number, keys);
    for (int64_t key = 0; key < std::ssize(values); ++key) {
      if (step.op == Op::variable) {
        values[key] = static_cast<double>(first[static_cast<size_t>(step.number)] + key);
      } else if (step.op == Op::lookup) {
        values[key] = look_up(step, first, key);
      } else {
        expressions::Operands x = {};
        for (size_t i = 0; i < step.operands.size(); ++i) {
          x[i] = at(step.operands[i], key);
        }
        values[key] = apply_in_format(step, x);
      }
    }
  }
}

}  // namespace attncheck::reference
