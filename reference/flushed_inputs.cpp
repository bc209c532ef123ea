#include "reference/flushed_inputs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/expectation.h"

namespace attncheck::reference {
namespace {

// An input may be flushed in one product and not in another, or for some tokens only.
constexpr double kPartialFlush = 2;
// What some of the flushed terms add up to has at most the spread of all of them, which a row's
// elements show even where one element's terms cancel. A normal variable passes six spreads twice
// in 10^9 times.
constexpr double kSpreadsOfAPart = 6;

bool is_f16_subnormal(double value) {
  return value != 0 && std::abs(value) < 0x1p-14;
}

Tensor without_subnormals(const Tensor& tensor) {
  std::vector<double> values = tensor.values();
  std::ranges::replace_if(values, is_f16_subnormal, 0.0);
  return Tensor::from_values(tensor.dtype(), tensor.shape(), values);
}

void add_movement(const Tensor& exact, const Tensor& moved, Allowance& allowance) {
  std::vector<double> distances = moved.values();
  std::ranges::transform(distances, exact.values(), distances.begin(), [](double a, double b) {
    return std::isfinite(a - b) ? std::abs(a - b) : 0;
  });
  const int64_t width = exact.rank() == 0 ? 1 : exact.dim(-1);
  for (int64_t first = 0; first < std::ssize(distances); first += width) {
    const auto row = distances.begin() + first;
    const double spread =
        std::sqrt(std::inner_product(row, row + width, row, 0.0) / static_cast<double>(width));
    for (int64_t i = first; i < first + width; ++i) {
      allowance.budget[i] += kPartialFlush * distances[i] + kSpreadsOfAPart * spread;
      const double sigma = allowance.sigma[i];
      allowance.sigma[i] = sigma > 0 ? std::hypot(sigma, std::max(distances[i], spread)) : 0;
    }
  }
}

}  // namespace

void allow_for_flushed_inputs(const Problem& problem, const TensorMap& expected,
                              Allowances& allowances) {
  for (const auto& [input, tensor] : problem.inputs) {
    if (tensor.dtype() != DType::f16 || !find_element(tensor, is_f16_subnormal)) {
      continue;
    }
    Problem flushed = problem;
    flushed.inputs[input] = without_subnormals(tensor);
    Expectation moved(std::move(flushed), /*digits50_work=*/0);
    for (auto& [name, allowance] : allowances.outputs) {
      add_movement(expected.at(name), moved.outputs().at(name), allowance);
    }
  }
}

}  // namespace attncheck::reference
