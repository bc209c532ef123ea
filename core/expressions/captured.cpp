#include "core/expressions/captured.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace attncheck {
namespace {

std::shared_ptr<const CapturedTensor> capture(const Tensor& tensor) {
  // A copy, since the caller's memory may change.
  CapturedTensor captured{tensor.clone(), tensor.values(), INFINITY, -INFINITY};
  for (const double value : captured.values) {
    captured.least = std::isnan(value) ? -INFINITY : std::min(captured.least, value);
    captured.most = std::isnan(value) ? INFINITY : std::max(captured.most, value);
  }
  return std::make_shared<const CapturedTensor>(std::move(captured));
}

}  // namespace

Params with_captured_tensors(const Params& params, const TensorMap& tensors) {
  int64_t elements = 0;
  for (const auto& [name, captured] : params.captured()) {
    elements += captured->tensor.size();
  }
  CapturedTensors more;
  for (const auto& [name, tensor] : tensors) {
    if (params.captured().contains(name)) {
      refuse("the captured tensor '{}' is given twice", name);
    }
    elements += tensor.size();
    if (elements > kMostCapturedElements) {
      refuse("with '{}' {}, the captured tensors are past the limit of {} elements", name,
             to_string(tensor.shape()), kMostCapturedElements);
    }
    more[name] = capture(tensor);
  }
  return params.with_captured(more);
}

Params with_captured_from(const Params& params, TensorMap& tensors) {
  TensorMap taken;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(kCapturedPrefix)) {
      taken[name.substr(kCapturedPrefix.size())] = tensor;
    }
  }
  std::erase_if(tensors, [](const auto& one) { return one.first.starts_with(kCapturedPrefix); });
  return with_captured_tensors(params, taken);
}

}  // namespace attncheck
