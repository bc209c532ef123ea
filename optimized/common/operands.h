// Getting at a problem's tensors. No attention maths belongs here: every back end uses it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/implementation.h"

namespace attncheck {

// Runs `in_double` for f64 storage and `in_float` for the rest.
Kernel by_storage(Kernel in_float, Kernel in_double);

// The inputs whose names start with a prefix, such as one layer's weights.
class Scope {
 public:
  explicit Scope(const Problem& problem, std::string prefix = "")
      : problem_(&problem), prefix_(std::move(prefix)) {}

  const Tensor& operator[](std::string_view name) const;
  const Tensor* find(std::string_view name) const;
  Scope nested(std::string_view name) const;
  Scope nested(std::string_view name, int64_t index) const;
  // The tensor "NAME.INDEX".
  const Tensor& numbered(std::string_view name, int64_t index) const;

 private:
  const Problem* problem_;
  std::string prefix_;
};

// Matrix [first][second] of a tensor, as a view.
Tensor head_of(const Tensor& tensor, int64_t first, int64_t second);

// One head's mask or bias, by query and key. False if the case has none.
template <class T>
struct Plane {
  const T* data = nullptr;
  int64_t query_stride = 0;
  int64_t key_stride = 0;

  explicit operator bool() const { return data != nullptr; }
  T operator()(int64_t query, int64_t key) const {
    return data[query * query_stride + key * key_stride];
  }
};

// An optional mask (T is uint8_t) or bias (float or double) that broadcasts to [B,H,Lq,Lk].
template <class T>
class Planes {
 public:
  explicit Planes(const Tensor* tensor);

  bool present() const { return present_; }

  Plane<T> at(int64_t batch, int64_t head) const {
    if (!present_) {
      return {};
    }
    const T* first = reinterpret_cast<const T*>(tensor_.data());
    return {first + batch * strides_[0] + head * strides_[1], strides_[2], strides_[3]};
  }

 private:
  bool present_;
  Tensor tensor_;
  int64_t strides_[4] = {};
};

// The values of an optional tensor, or `count` copies of `otherwise`.
template <class T>
std::vector<T> values_or(const Tensor* tensor, int64_t count, T otherwise) {
  return tensor != nullptr ? tensor->values<T>() : std::vector<T>(count, otherwise);
}

// The sizes in x [B,(T,)*shape,C].
struct LatticeShape {
  int64_t batch;
  int64_t steps;  // 1 without time
  Shape axes;
  int64_t cells;
  int64_t channels;

  static LatticeShape of(const Problem& problem);
};

}  // namespace attncheck
