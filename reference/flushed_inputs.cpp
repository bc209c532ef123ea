#include "reference/flushed_inputs.h"

#include <algorithm>
#include <cmath>

#include "reference/expectation.h"

namespace attncheck::reference {
namespace {

// An input may be flushed in one product and not in another, where their errors would have
// cancelled in part.
constexpr double kPartialFlush = 2;

bool is_f16_subnormal(double value) {
  return value != 0 && std::abs(value) < 0x1p-14;
}

Tensor without_subnormals(const Tensor& tensor) {
  std::vector<double> values = tensor.values();
  std::ranges::replace_if(values, is_f16_subnormal, 0.0);
  return Tensor::from_values(tensor.dtype(), tensor.shape(), values);
}

void add_movement(const std::vector<double>& exact, const std::vector<double>& moved,
                  Allowance& allowance) {
  for (size_t i = 0; i < exact.size(); ++i) {
    const double distance = std::abs(moved[i] - exact[i]);
    if (std::isfinite(distance)) {
      allowance.budget[i] += kPartialFlush * distance;
      allowance.sigma[i] = allowance.sigma[i] > 0 ? std::hypot(allowance.sigma[i], distance) : 0;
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
      add_movement(expected.at(name).values(), moved.outputs().at(name).values(), allowance);
    }
  }
}

}  // namespace attncheck::reference
