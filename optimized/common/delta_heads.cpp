#include "optimized/common/delta_heads.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "optimized/common/options.h"

namespace attncheck {
namespace {

Tensor with_unit_rows(const Tensor& rows) {
  std::vector<double> values = rows.values();
  const int64_t width = rows.dim(-1);
  for (auto row = values.begin(); row != values.end(); row += width) {
    const double length = std::sqrt(std::inner_product(row, row + width, row, kL2NormEpsilon));
    std::transform(row, row + width, row, [&](double x) { return x / length; });
  }
  return Tensor::from_values(accumulator_type(rows.dtype()), rows.shape(), values);
}

Tensor with_repeated_heads(const Tensor& tensor, int64_t heads) {
  Shape shape = tensor.shape();
  const int64_t group = heads / std::exchange(shape[1], heads);
  Tensor repeated = Tensor::zeros(tensor.dtype(), shape);
  for (int64_t head = 0; head < heads; ++head) {
    repeated.select(1, head).copy_from(tensor.select(1, head / group));
  }
  return repeated;
}

}  // namespace

Kernel on_plain_delta_heads(Kernel kernel) {
  return [kernel = std::move(kernel)](const Problem& problem, const TensorMap& outputs) {
    Problem plain = problem;
    for (const auto& [name, heads] : {std::pair("q", "Hq"), std::pair("k", "H")}) {
      Tensor& tensor = plain.inputs.at(name);
      if (problem.params.flag("qk_norm")) {
        tensor = with_unit_rows(tensor);
      }
      if (problem.dims.contains("Hv")) {
        tensor = with_repeated_heads(tensor, problem.dim("Hv"));
        plain.dims[heads] = problem.dim("Hv");
      }
    }
    kernel(plain, outputs);
  };
}

}  // namespace attncheck
