#include "core/tensor.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "core/codecs.h"
#include "core/element_runs.h"
#include "core/error.h"
#include "core/memory.h"

namespace attncheck {
namespace {

using codecs::with_codec;

template <class T>
void write_values(const Tensor& tensor, std::span<const T> values) {
  if (std::ssize(values) != tensor.size()) {
    throw std::logic_error("the number of values differs from the tensor's size");
  }
  for_each_run(tensor, [&](const ElementRun& run) { write_run(run, &values[run.position]); });
}

enum class Direction { pack, unpack };

template <class Word>
void transfer_words(const ElementRun& run, std::byte* packed, Direction direction) {
  auto* apart = reinterpret_cast<Word*>(run.data);
  Word* together = reinterpret_cast<Word*>(packed) + run.position;
  if (run.stride == 1) {
    const bool packs = direction == Direction::pack;
    std::memmove(packs ? together : apart, packs ? apart : together, run.count * sizeof(Word));
  } else if (direction == Direction::pack) {
    for (int64_t i = 0; i < run.count; ++i) {
      std::memcpy(together + i, apart + i * run.stride, sizeof(Word));
    }
  } else {
    for (int64_t i = 0; i < run.count; ++i) {
      std::memcpy(apart + i * run.stride, together + i, sizeof(Word));
    }
  }
}

// Moves bits between a strided tensor and row-major memory.
void transfer(const Tensor& tensor, std::byte* packed, Direction direction) {
  const int64_t width = byte_size(tensor.dtype());
  const auto move = width == 1   ? transfer_words<uint8_t>
                    : width == 2 ? transfer_words<uint16_t>
                    : width == 4 ? transfer_words<uint32_t>
                                 : transfer_words<uint64_t>;
  for_each_run(tensor, [&](const ElementRun& run) { move(run, packed, direction); });
}

// Half a MiB of doubles stays in the cache.
constexpr int64_t kPiece = int64_t{1} << 16;

// Visits matching views of two tensors of one shape, which are small unless both are contiguous.
void for_each_pair(const Tensor& a, const Tensor& b,
                   const std::function<void(const Tensor&, const Tensor&)>& visit) {
  if (a.size() <= kPiece || (a.is_contiguous() && b.is_contiguous())) {
    visit(a, b);
    return;
  }
  const int axis =
      std::ranges::find_if(a.shape(), [](int64_t size) { return size > 1; }) - a.shape().begin();
  const int64_t half = a.dim(axis) / 2;
  for_each_pair(a.slice(axis, 0, half), b.slice(axis, 0, half), visit);
  for_each_pair(a.slice(axis, half, a.dim(axis)), b.slice(axis, half, a.dim(axis)), visit);
}

}  // namespace

int64_t element_count(const Shape& shape) {
  if (shape.size() > kMaxRank) {
    refuse("rank {} is past the limit of {}", shape.size(), kMaxRank);
  }
  int64_t count = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0) {
      refuse("shape {} has a negative size", to_string(shape));
    }
    if (size > kMaxElements / count) {
      refuse("shape {} is past the limit of {} elements", to_string(shape), kMaxElements);
    }
    empty = empty || size == 0;
    count *= std::max<int64_t>(size, 1);
  }
  return empty ? 0 : count;
}

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

Shape unravel(int64_t position, const Shape& shape) {
  Shape index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    index[axis] = position % shape[axis];
    position /= shape[axis];
  }
  return index;
}

std::string to_string(const Shape& shape) {
  return fmt::format("[{}]", fmt::join(shape, ","));
}

Tensor::Tensor(DType dtype, Shape shape, Shape strides, std::byte* data,
               std::shared_ptr<void> owner)
    : dtype_(dtype),
      shape_(std::move(shape)),
      strides_(std::move(strides)),
      data_(data),
      owner_(std::move(owner)) {}

Tensor Tensor::from_values(DType dtype, const Shape& shape, std::span<const double> values) {
  Tensor tensor = uninitialized_tensor(dtype, shape);
  tensor.assign(values);
  return tensor;
}

int64_t Tensor::size() const {
  return std::accumulate(shape_.begin(), shape_.end(), int64_t{1}, std::multiplies<>());
}

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (size_t axis = shape_.size(); axis-- > 0;) {
    if (shape_[axis] > 1 && strides_[axis] != expected) {
      return size() == 0;
    }
    expected *= shape_[axis];
  }
  return true;
}

Tensor Tensor::slice(int axis, int64_t begin, int64_t end) const {
  if (begin < 0 || end < begin || end > dim(axis)) {
    throw std::out_of_range("slice outside the tensor");
  }
  Tensor view = *this;
  view.shape_[resolve(axis)] = end - begin;
  if (view.size() > 0) {
    view.data_ += begin * strides_[resolve(axis)] * byte_size(dtype_);
  }
  return view;
}

Tensor Tensor::select(int axis, int64_t index) const {
  Tensor view = slice(axis, index, index + 1);
  const auto place = static_cast<ptrdiff_t>(resolve(axis));
  view.shape_.erase(view.shape_.begin() + place);
  view.strides_.erase(view.strides_.begin() + place);
  return view;
}

Tensor Tensor::permute(const std::vector<int>& order) const {
  Tensor view = *this;
  for (size_t axis = 0; axis < shape_.size(); ++axis) {
    view.shape_[axis] = shape_.at(order.at(axis));
    view.strides_[axis] = strides_.at(order.at(axis));
  }
  return view;
}

Tensor Tensor::swap_axes(int first, int second) const {
  std::vector<int> order(shape_.size());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order.at(resolve(first)), order.at(resolve(second)));
  return permute(order);
}

Tensor Tensor::broadcast_to(const Shape& shape) const {
  Shape strides(shape.size(), 0);
  for (size_t back = 1; back <= shape_.size(); ++back) {
    const size_t own = shape_.size() - back;
    const size_t target = shape.size() - back;
    if (shape_[own] == shape.at(target)) {
      strides[target] = strides_[own];
    } else if (shape_[own] != 1) {
      throw std::logic_error("the shapes do not broadcast");
    }
  }
  return {dtype_, shape, strides, data_, owner_};
}

Tensor Tensor::contiguous() const {
  return is_contiguous() ? *this : clone();
}

Tensor Tensor::reshape(const Shape& shape) const {
  if (element_count(shape) != size()) {
    throw std::logic_error("reshape changes the number of elements");
  }
  const Tensor packed = contiguous();
  return {dtype_, shape, row_major_strides(shape), packed.data_, packed.owner_};
}

Tensor Tensor::cast(DType dtype) const {
  if (dtype == dtype_) {
    return *this;
  }
  Tensor result = uninitialized_tensor(dtype, shape_);
  const ElementRun all{dtype, result.data_, size()};
  for_each_values(*this, [&](std::span<const double> values, int64_t position) {
    write_run(all.part(position, std::ssize(values)), values.data());
  });
  return result;
}

Tensor Tensor::clone() const {
  Tensor copy = uninitialized_tensor(dtype_, shape_);
  transfer(*this, copy.data_, Direction::pack);
  return copy;
}

Tensor Tensor::element(const Shape& index) const {
  int64_t offset = 0;
  for (size_t axis = 0; axis < shape_.size(); ++axis) {
    if (index.at(axis) < 0 || index[axis] >= shape_[axis]) {
      throw std::out_of_range("index outside the tensor");
    }
    offset += index[axis] * strides_[axis];
  }
  return {dtype_, {}, {}, data_ + offset * byte_size(dtype_), nullptr};
}

double Tensor::at(const Shape& index) const {
  double value = 0;
  element(index).read_into(&value);
  return value;
}

void Tensor::set(const Shape& index, double value) const {
  element(index).fill(value);
}

template <class T>
void Tensor::read_into(T* destination) const {
  for_each_run(*this, [&](const ElementRun& run) { read_run(run, destination + run.position); });
}

template <class T>
std::vector<T> Tensor::values() const {
  std::vector<T> result;
  result.reserve(size());
  prefer_huge_pages(result.data(), size() * sizeof(T));
  result.resize(size());
  read_into(result.data());
  return result;
}

template void Tensor::read_into(float*) const;
template void Tensor::read_into(double*) const;
template std::vector<float> Tensor::values() const;
template std::vector<double> Tensor::values() const;

void Tensor::assign(std::span<const float> values) const {
  write_values(*this, values);
}

void Tensor::assign(std::span<const double> values) const {
  write_values(*this, values);
}

void Tensor::copy_from(const Tensor& source) const {
  if (source.shape_ != shape_) {
    throw std::logic_error("copy between different shapes");
  }
  const auto copy = [](const Tensor& to, const Tensor& from) {
    if (to.is_contiguous() && !from.is_contiguous() && to.dtype_ == from.dtype_) {
      transfer(from, to.data_, Direction::pack);
    } else {
      transfer(to, from.cast(to.dtype_).contiguous().data_, Direction::unpack);
    }
  };
  // Two views of one memory may overlap, so all is read before anything is written.
  const bool may_overlap = owner_ != nullptr && owner_ == source.owner_;
  for_each_pair(*this, may_overlap ? source.clone() : source, copy);
}

void Tensor::fill(double value) const {
  with_codec(dtype_, [&]<class Codec>(Codec codec) {
    const auto element = codec.store(value);
    for_each_run(*this, [&](const ElementRun& run) {
      auto* stored = reinterpret_cast<typename Codec::Stored*>(run.data);
      for (int64_t i = 0; i < run.count; ++i) {
        stored[i * run.stride] = element;
      }
    });
  });
}

Tensor concatenate(const std::vector<Tensor>& parts, int axis) {
  Shape shape = parts.at(0).shape();
  int64_t& length = shape.at(axis < 0 ? axis + parts[0].rank() : axis);
  length = 0;
  for (const Tensor& part : parts) {
    length += part.dim(axis);
  }
  Tensor whole = Tensor::zeros(parts[0].dtype(), shape);
  int64_t begin = 0;
  for (const Tensor& part : parts) {
    whole.slice(axis, begin, begin + part.dim(axis)).copy_from(part);
    begin += part.dim(axis);
  }
  return whole;
}

std::optional<Shape> find_element(const Tensor& tensor, const std::function<bool(double)>& test) {
  std::optional<Shape> index;
  for_each_values(tensor, [&](std::span<const double> values, int64_t position) {
    const auto found = index ? values.end() : std::ranges::find_if(values, std::cref(test));
    if (found != values.end()) {
      index = unravel(position + (found - values.begin()), tensor.shape());
    }
  });
  return index;
}

bool same_bits(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) {
    return false;
  }
  bool same = true;
  for_each_pair(a, b, [&](const Tensor& x, const Tensor& y) {
    same = same && (x.size() == 0 ||
                    std::memcmp(x.contiguous().data(), y.contiguous().data(), x.byte_count()) == 0);
  });
  return same;
}

}  // namespace attncheck
