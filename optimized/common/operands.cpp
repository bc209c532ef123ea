#include "optimized/common/operands.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

namespace attncheck {
namespace {

// Only -inf hides a key, so a finite f64 bias must stay finite in f32.
void keep_finite(std::vector<double>& values) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  for (double& value : values) {
    if (std::isfinite(value)) {
      value = std::clamp(value, -kLargest, kLargest);
    }
  }
}

template <class T>
Tensor converted(const Tensor& tensor) {
  constexpr DType kType = std::is_same_v<T, float> ? DType::f32 : DType::f64;
  if (tensor.dtype() == kType) {
    return tensor;
  }
  if (tensor.dtype() == DType::f64) {
    std::vector<double> values = tensor.values();
    keep_finite(values);
    return Tensor::from_values(kType, tensor.shape(), values);
  }
  Tensor result = Tensor::zeros(kType, tensor.shape());
  tensor.read_into(reinterpret_cast<T*>(result.data()));
  return result;
}

}  // namespace

Kernel by_storage(Kernel in_float, Kernel in_double) {
  return [narrow = std::move(in_float), wide = std::move(in_double)](const Problem& problem,
                                                                     const TensorMap& outputs) {
    (problem.storage == DType::f64 ? wide : narrow)(problem, outputs);
  };
}

const Tensor& Scope::operator[](std::string_view name) const {
  return problem_->input(prefix_ + std::string(name));
}

const Tensor* Scope::find(std::string_view name) const {
  return problem_->find(prefix_ + std::string(name));
}

Scope Scope::nested(std::string_view name) const {
  return Scope(*problem_, prefix_ + std::string(name) + ".");
}

Scope Scope::nested(std::string_view name, int64_t index) const {
  return nested(name).nested(std::to_string(index));
}

const Tensor& Scope::numbered(std::string_view name, int64_t index) const {
  return nested(name)[std::to_string(index)];
}

Tensor head_of(const Tensor& tensor, int64_t first, int64_t second) {
  return tensor.select(0, first).select(0, second);
}

template <class T>
Planes<T>::Planes(const Tensor* tensor) : present_(tensor != nullptr) {
  if (!present_) {
    return;
  }
  // An expanded view is cut back to what it stores, so that converting it costs no more.
  tensor_ = *tensor;
  for (int axis = 0; axis < tensor_.rank(); ++axis) {
    if (tensor_.strides()[axis] == 0 && tensor_.dim(axis) > 1) {
      tensor_ = tensor_.slice(axis, 0, 1);
    }
  }
  if constexpr (std::is_floating_point_v<T>) {
    tensor_ = converted<T>(tensor_);
  }
  const int missing = static_cast<int>(std::size(strides_)) - tensor_.rank();
  for (int axis = 0; axis < tensor_.rank(); ++axis) {
    strides_[missing + axis] = tensor_.dim(axis) > 1 ? tensor_.strides()[axis] : 0;
  }
}

template class Planes<uint8_t>;
template class Planes<float>;
template class Planes<double>;

LatticeShape LatticeShape::of(const Problem& problem) {
  const Shape& shape = problem.input("x").shape();
  const bool time = problem.params.flag("time");
  const Shape axes(shape.begin() + (time ? 2 : 1), shape.end() - 1);
  return {.batch = shape[0],
          .steps = time ? shape[1] : 1,
          .axes = axes,
          .cells = element_count(axes),
          .channels = shape.back()};
}

}  // namespace attncheck
