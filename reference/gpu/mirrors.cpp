#include "reference/gpu/mirrors.h"

#include <sys/mman.h>

#include <algorithm>
#include <functional>
#include <new>
#include <stdexcept>

#include "reference/gpu/device.h"

namespace attncheck::reference::gpu {
namespace {

Axes strided_axes(const Shape& shape, const Shape& strides) {
  constexpr int kAxes = std::size(Axes().shape);
  Axes axes;
  for (int axis = 0; axis < kAxes; ++axis) {
    const auto own = axis - kAxes + std::ssize(shape);
    axes.shape[axis] = own < 0 ? 1 : shape[own];
    axes.strides[axis] = axes.shape[axis] == 1 ? 0 : strides[own];
  }
  return axes;
}

bool runs_backward(const Tensor& tensor) {
  return std::ranges::any_of(tensor.strides(), [](int64_t stride) { return stride < 0; });
}

// From its first element to the end of its last, unless it runs backward.
int64_t bytes_spanned(const Tensor& tensor) {
  int64_t last = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    last += (tensor.dim(axis) - 1) * tensor.strides()[axis];
  }
  return tensor.size() == 0 ? 0 : (last + 1) * byte_size(tensor.dtype());
}

Tensor in_form_of(const Tensor& model, const std::shared_ptr<void>& memory) {
  return {model.dtype(), model.shape(), model.strides(), static_cast<std::byte*>(memory.get()),
          memory};
}

}  // namespace

Axes axes_of(const Shape& shape) {
  return strided_axes(shape, row_major_strides(shape));
}

struct Mirrors::Mirror {
  Tensor on_host;
  Tensor on_device;
  int64_t bytes;
  bool is_filled;

  int64_t offset_of(const Tensor& view) const { return view.data() - on_host.data(); }
};

Tensor Mirrors::stand_in_for(const Tensor& on_device) {
  if (runs_backward(on_device)) {
    throw std::invalid_argument("a tensor on the GPU has a negative stride");
  }
  const int64_t bytes = bytes_spanned(on_device);
  if (bytes == 0) {
    return Tensor::zeros(on_device.dtype(), on_device.shape());
  }
  void* pages = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    throw std::bad_alloc();
  }
  const std::shared_ptr<void> memory(pages, [bytes](void* start) { munmap(start, bytes); });
  Tensor stand_in = in_form_of(on_device, memory);
  mirrors_.push_back(std::make_shared<Mirror>(Mirror{stand_in, on_device, bytes, false}));
  return stand_in;
}

void Mirrors::bring_to_host() const {
  for (const auto& mirror : mirrors_) {
    if (mirror->is_filled) {
      continue;
    }
    if (mprotect(mirror->on_host.data(), mirror->bytes, PROT_READ | PROT_WRITE) != 0) {
      throw std::bad_alloc();
    }
    device_->download(mirror->on_host.data(), mirror->on_device.data(), mirror->bytes);
    mirror->is_filled = true;
  }
}

Tensor Mirrors::readable(const Tensor& view) const {
  const Mirror* mirror = find(view);
  if (mirror == nullptr || mirror->is_filled) {
    return view;
  }
  const int64_t bytes = bytes_spanned(view);
  const auto memory = std::make_shared<Tensor>(Tensor::zeros(DType::u8, {bytes}));
  device_->download(memory->data(), mirror->on_device.data() + mirror->offset_of(view), bytes);
  return in_form_of(view, {memory, memory->data()}).contiguous();
}

Tensor Mirrors::mirrored(const Tensor& tensor) {
  if (tensor.size() == 0 || find(tensor) != nullptr) {
    return tensor;
  }
  // An axis of 1 may have any stride.
  Tensor packed = tensor.reshape(tensor.shape());
  const int64_t bytes = packed.byte_count();
  const Tensor twin = in_form_of(packed, device_->allocate(bytes));
  device_->upload(twin.data(), packed.data(), bytes);
  mirrors_.push_back(std::make_shared<Mirror>(Mirror{packed, twin, bytes, true}));
  return packed;
}

Elements Mirrors::elements_of(const Tensor& view) const {
  Elements elements{.dtype = view.dtype(), .axes = strided_axes(view.shape(), view.strides())};
  if (const Mirror* mirror = find(view)) {
    elements.memory = {mirror->on_device.data(), mirror->bytes};
    elements.first_byte = mirror->offset_of(view);
  } else if (view.size() > 0) {
    throw std::logic_error("a tensor is not on the device");
  }
  return elements;
}

Mirrors::Mirror* Mirrors::find(const Tensor& view) const {
  if (view.size() == 0 || runs_backward(view)) {
    return nullptr;
  }
  const std::byte* end = view.data() + bytes_spanned(view);
  const auto holds = [&](const auto& mirror) {
    const std::less_equal<const std::byte*> is_up_to;
    const std::byte* start = mirror->on_host.data();
    return is_up_to(start, view.data()) && is_up_to(end, start + mirror->bytes);
  };
  const auto found = std::ranges::find_if(mirrors_, holds);
  return found == mirrors_.end() ? nullptr : found->get();
}

}  // namespace attncheck::reference::gpu
