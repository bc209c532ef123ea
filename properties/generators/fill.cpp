#include "properties/generators/fill.h"

#include <numbers>

#include "core/parallel.h"

namespace attncheck {

double Element::normal() const {
  const uint64_t more = mix(bits_, 0);
  // Rotating gives four nearly independent uniform variables, each with a full mantissa.
  const double sum = signed_unit(bits_) + signed_unit(std::rotl(bits_, 32)) + signed_unit(more) +
                     signed_unit(std::rotl(more, 32));
  return sum * (std::numbers::sqrt3 / 2);
}

Fill gaussian(double deviation, double mean) {
  return [=](const Element& element) { return mean + deviation * element.normal(); };
}

Fill constant(double value) {
  return [=](const Element&) { return value; };
}

Fill one_hot(int64_t width) {
  return [=](const Element& element) { return element[-2] % width == element[-1] ? 1 : 0; };
}

Tensor make_tensor(DType dtype, const Shape& shape, uint64_t seed, const Fill& fill) {
  std::vector<double> values(element_count(shape));
  const int64_t width = shape.empty() ? 1 : shape.back();
  for (int64_t row = 0; row < std::ssize(values); row += width) {
    stop_if_cancelled();
    Shape index = shape.empty() ? Shape{0} : unravel(row, shape);
    uint64_t row_seed = seed;
    for (const int64_t position : index) {
      row_seed = mix(row_seed, position);
    }
    for (int64_t column = 0; column < width; ++column) {
      index.back() = column;
      values[row + column] = fill(Element(index, mix(row_seed, column)));
    }
  }
  return Tensor::from_values(dtype, shape, values);
}

}  // namespace attncheck
