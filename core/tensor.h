// A strided view of host memory. Copies share their elements, as in NumPy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace attncheck {

// Also used for strides, which count elements, and for the index of one element.
using Shape = std::vector<int64_t>;

// The largest variant needs 9: batch, time, six lattice axes and channels.
inline constexpr int kMaxRank = 16;
// A pool of 128 GiB in 16 bits, and far enough below 2^63 that no byte offset overflows.
inline constexpr int64_t kMaxElements = int64_t{1} << 36;

// Refuses a negative size, and a rank or a count past the limits. Sizes of 0 count as 1 there.
int64_t element_count(const Shape& shape);

Shape row_major_strides(const Shape& shape);

// The index of the element at a row-major position.
Shape unravel(int64_t position, const Shape& shape);

// "[2,3,4]"
std::string to_string(const Shape& shape);

class Tensor {
 public:
  Tensor() = default;

  // `data` is aligned for `dtype` and stays valid while `owner` lives.
  Tensor(DType dtype, Shape shape, Shape strides, std::byte* data, std::shared_ptr<void> owner);

  static Tensor zeros(DType dtype, const Shape& shape);
  static Tensor from_values(DType dtype, const Shape& shape, std::span<const double> values);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t size() const;
  int64_t byte_count() const { return size() * byte_size(dtype_); }
  std::byte* data() const { return data_; }
  bool is_contiguous() const;

  // A negative axis counts from the end, here and below.
  int64_t dim(int axis) const { return shape_.at(resolve(axis)); }

  // Views.
  Tensor slice(int axis, int64_t begin, int64_t end) const;
  Tensor select(int axis, int64_t index) const;
  Tensor permute(const std::vector<int>& order) const;
  Tensor swap_axes(int first, int second) const;
  Tensor broadcast_to(const Shape& shape) const;
  // The same bits in another type of the same size.
  Tensor viewed_as(DType dtype) const { return {dtype, shape_, strides_, data_, owner_}; }

  // Views where the memory allows it, else copies.
  Tensor contiguous() const;
  Tensor reshape(const Shape& shape) const;
  Tensor cast(DType dtype) const;

  Tensor clone() const;

  // One element. Slow: prefer values() in loops.
  double at(const Shape& index) const;
  void set(const Shape& index, double value) const;

  // All elements in row-major order. T is float or double.
  template <class T = double>
  std::vector<T> values() const;
  template <class T>
  void read_into(T* destination) const;

  // Overwrite the elements, rounding to this tensor's type.
  void assign(std::span<const float> values) const;
  void assign(std::span<const double> values) const;
  void copy_from(const Tensor& source) const;
  void fill(double value) const;

 private:
  size_t resolve(int axis) const { return static_cast<size_t>(axis < 0 ? axis + rank() : axis); }
  Tensor element(const Shape& index) const;

  DType dtype_ = DType::f64;
  Shape shape_ = {0};
  Shape strides_ = {1};
  std::byte* data_ = nullptr;
  std::shared_ptr<void> owner_;
};

using TensorMap = std::map<std::string, Tensor, std::less<>>;

Tensor concatenate(const std::vector<Tensor>& parts, int axis);

// The index of the first element that passes the test. It needs no copy of a big tensor.
std::optional<Shape> find_element(const Tensor& tensor, const std::function<bool(double)>& test);

// Equal type, shape and bytes.
bool same_bits(const Tensor& a, const Tensor& b);

}  // namespace attncheck
