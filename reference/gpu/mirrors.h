// Host tensors that have a twin on the device. Any view of one finds its elements there by address.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "core/tensor.h"

namespace attncheck::reference::gpu {

class Device;
struct Axes;
struct Elements;

// Contiguous, as the kernels index it.
Axes axes_of(const Shape& shape);

// Copies share the tensors that they know so far.
class Mirrors {
 public:
  Mirrors() = default;
  explicit Mirrors(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  // For a tensor whose memory is on the device, one of the same form whose memory is only reserved.
  // It may be viewed and validated. Reading it before bring_to_host() is a fault of the process,
  // and so can never pass for reading zeros.
  Tensor stand_in_for(const Tensor& on_device);
  // Fills all stand-ins.
  void bring_to_host() const;
  // A view that may be read: itself, or a copy of that part of a stand-in.
  Tensor readable(const Tensor& view) const;

  // A tensor of the same values that has a twin. It is uploaded unless it has one already.
  Tensor mirrored(const Tensor& tensor);
  // Of a view of such a tensor.
  Elements elements_of(const Tensor& view) const;

 private:
  struct Mirror;

  Mirror* find(const Tensor& view) const;

  std::shared_ptr<Device> device_;
  std::vector<std::shared_ptr<Mirror>> mirrors_;
};

}  // namespace attncheck::reference::gpu
