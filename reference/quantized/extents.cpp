#include "reference/quantized/extents.h"

#include <algorithm>
#include <cmath>

#include "core/stored/names.h"
#include "reference/budgets/softmax_model.h"
#include "reference/sequences.h"

namespace attncheck::reference {

Extent extent_of(const Tensor& tensor) {
  Extent extent;
  find_element(tensor, [&](double value) {
    if (value != 0 && !is_wild(value)) {
      int exponent = 0;
      extent.largest = std::max(extent.largest, std::abs(value));
      extent.powers_of_two = extent.powers_of_two && std::abs(std::frexp(value, &exponent)) == 0.5;
    }
    return false;
  });
  return extent;
}

Extent InputExtents::of(const std::string& input) const {
  // Values that are a part of the keys may share their scale.
  if (input == "v" && call_.given.is_set(kValueDim)) {
    return of("k");
  }
  if (!extents_.contains(input)) {
    const TensorMap& inputs = call_.uncut_inputs ? *call_.uncut_inputs : call_.inputs;
    extents_[input] = extent_of(inputs.at(input));
  }
  return extents_.at(input);
}

const std::vector<double>& InputExtents::packed_key_means() const {
  if (key_means_.empty() && is_packed(call_)) {
    const Tensor k = call_.input("k").select(0, 0);
    for (int64_t head = 0; head < k.dim(0); ++head) {
      const auto means = column_means(tame_values(k.select(0, head)), k.dim(1), k.dim(2));
      key_means_.insert(key_means_.end(), means.begin(), means.end());
    }
  }
  return key_means_;
}

std::vector<double> tame_values(const Tensor& matrix) {
  std::vector<double> values = matrix.values();
  std::ranges::replace_if(values, is_wild, 0.0);
  return values;
}

std::vector<double> column_means(const std::vector<double>& matrix, int64_t rows, int64_t columns) {
  std::vector<double> means(columns);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t c = 0; c < columns; ++c) {
      means[c] += matrix[row * columns + c];
    }
  }
  for (double& mean : means) {
    mean /= static_cast<double>(std::max<int64_t>(rows, 1));
  }
  return means;
}

}  // namespace attncheck::reference
