#include "golden/designs/patterns.h"

#include <cmath>
#include <numbers>

#include "core/hash.h"

namespace attncheck::golden {

double Place::root_of_size(int axis) const {
  // IEEE 754 defines the square root to the last bit, unlike exp or log.
  return std::sqrt(static_cast<double>(size(axis)));
}

double Place::uniform() const {
  return (signed_unit(bits) + 1) / 2;
}

double Place::normal() const {
  // Four uniform variables of variance 1/3 each.
  double sum = 0;
  for (uint64_t term = 0; term < 4; ++term) {
    sum += signed_unit(mix(bits, term));
  }
  return sum * (std::numbers::sqrt3 / 2);
}

Tensor fill_tensor(DType dtype, const Shape& shape, uint64_t seed, const Pattern& pattern) {
  std::vector<double> values(element_count(shape));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = pattern({unravel(i, shape), shape, mix(seed, i)});
  }
  return Tensor::from_values(dtype, shape, values);
}

Pattern normal(double deviation, double mean) {
  return [=](const Place& at) { return mean + deviation * at.normal(); };
}

Pattern uniform(double least, double most) {
  return [=](const Place& at) { return least + (most - least) * at.uniform(); };
}

Pattern all(double value) {
  return [=](const Place&) { return value; };
}

Pattern cycle(const std::vector<double>& values) {
  return [=](const Place& at) { return values[at[-1] % std::ssize(values)]; };
}

Pattern weights(double gain) {
  return [=](const Place& at) { return gain * at.normal() / at.root_of_size(-1); };
}

Pattern one_hot() {
  return [](const Place& at) { return at[-2] % at.size(-1) == at[-1] ? 1 : 0; };
}

Pattern share(double probability) {
  return [=](const Place& at) { return at.uniform() < probability ? 1 : 0; };
}

Pattern except(const Pattern& pattern, double value,
               const std::function<bool(const Place&)>& test) {
  return [=](const Place& at) { return test(at) ? value : pattern(at); };
}

}  // namespace attncheck::golden
