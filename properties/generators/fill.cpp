#include "properties/generators/fill.h"

#include <algorithm>
#include <bit>
#include <numbers>
#include <span>
#include <vector>

#include "core/element_runs.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "core/vector_loops.h"

namespace attncheck {
namespace {

template <auto to_signed_unit>
double normal_from(uint64_t bits) {
  const uint64_t more = mix(bits, 0);
  // Rotating gives four nearly independent uniform variables, each with a full mantissa.
  const double sum = to_signed_unit(bits) + to_signed_unit(std::rotl(bits, 32)) +
                     to_signed_unit(more) + to_signed_unit(std::rotl(more, 32));
  return sum * (std::numbers::sqrt3 / 2);
}

struct Gaussian {
  double deviation;
  double mean;

  double operator()(const Element& element) const { return mean + deviation * element.normal(); }
};

void fill_gaussian_row(Gaussian fill, uint64_t row_seed, std::span<double> row) {
  for (size_t column = 0; column < row.size(); ++column) {
    const double normal = normal_from<signed_unit_in_vectors>(mix(row_seed, column));
    row[column] = fill.mean + fill.deviation * normal;
  }
}

// `index` is that of the row's first element, before and after.
void fill_row(const Fill& fill, uint64_t seed, Shape& index, std::span<double> row) {
  for (const int64_t position : index) {
    seed = mix(seed, position);
  }
  // Most elements of a gate come from this one, which needs no call for each.
  if (const auto* gaussian = fill.target<Gaussian>()) {
    vectorized([&] { fill_gaussian_row(*gaussian, seed, row); });
    return;
  }
  for (int64_t column = 0; column < std::ssize(row); ++column) {
    index.back() = column;
    row[column] = fill(Element(index, mix(seed, column)));
  }
  index.back() = 0;
}

}  // namespace

double Element::normal() const {
  return normal_from<signed_unit>(bits_);
}

Fill gaussian(double deviation, double mean) {
  return Gaussian{deviation, mean};
}

Fill constant(double value) {
  return [=](const Element&) { return value; };
}

Fill one_hot(int64_t width) {
  return [=](const Element& element) { return element[-2] % width == element[-1] ? 1 : 0; };
}

Tensor make_tensor(DType dtype, const Shape& shape, uint64_t seed, const Fill& fill) {
  // 8 KiB of doubles stay in the cache.
  constexpr int64_t kValuesAtOnce = 1024;
  Tensor tensor = uninitialized_tensor(dtype, shape);
  const ElementRun all{dtype, tensor.data(), tensor.size()};
  if (all.count == 0) {
    return tensor;
  }
  const Shape sizes = shape.empty() ? Shape{1} : shape;
  const int64_t width = sizes.back();
  const int64_t step = std::min(std::max<int64_t>(kValuesAtOnce / width, 1) * width, all.count);
  std::vector<double> values(step);
  Shape index(sizes.size());
  for (int64_t first = 0; first < all.count; first += step) {
    stop_if_cancelled();
    const ElementRun part = all.part(first, std::min(step, all.count - first));
    for (int64_t row = 0; row < part.count; row += width) {
      fill_row(fill, seed, index, std::span(values).subspan(row, width));
      step_to_next_row(index, sizes);
    }
    write_run(part, values.data());
  }
  return tensor;
}

}  // namespace attncheck
