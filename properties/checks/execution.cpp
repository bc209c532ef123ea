#include "properties/checks/execution.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "core/hash.h"

namespace attncheck {
namespace {

// Four of the widest vector stores.
constexpr int64_t kGuardBytes = 256;

class GuardedBuffer {
 public:
  GuardedBuffer(DType dtype, const Shape& shape) : bytes_(element_count(shape) * byte_size(dtype)) {
    const int64_t marks = (bytes_ + 1) / 2 + kGuardBytes;
    memory_ = std::make_shared<std::vector<uint16_t>>(marks, kUnwrittenMark);
    tensor_ = Tensor(dtype, shape, row_major_strides(shape), start() + kGuardBytes, memory_);
  }

  const Tensor& tensor() const { return tensor_; }

  bool guards_intact() const {
    const auto* after = memory_->data() + kGuardBytes / 2 + (bytes_ + 1) / 2;
    return is_marked(memory_->data(), kGuardBytes) && is_marked(after, kGuardBytes);
  }

  std::optional<int64_t> first_unwritten() const {
    const int64_t width = byte_size(tensor_.dtype());
    for (int64_t i = 0; i < bytes_ / width; ++i) {
      if (is_marked(memory_->data() + (kGuardBytes + i * width) / 2, width)) {
        return i;
      }
    }
    return std::nullopt;
  }

 private:
  std::byte* start() const { return reinterpret_cast<std::byte*>(memory_->data()); }

  static bool is_marked(const uint16_t* first, int64_t bytes) {
    return std::all_of(first, first + bytes / 2,
                       [](uint16_t word) { return word == kUnwrittenMark; });
  }

  int64_t bytes_;
  std::shared_ptr<std::vector<uint16_t>> memory_;
  Tensor tensor_;
};

// The views that users pass: [B,L,H,D] seen as [B,H,L,D], a transpose, one third of a fused
// projection, and the used part of a longer cache.
Tensor strided_like(const Tensor& source, uint64_t seed) {
  Shape shape = source.shape();
  const int rank = source.rank();
  const auto marked = [&] { return GuardedBuffer(source.dtype(), shape).tensor(); };
  const uint64_t style = seed % kKindsOfView;
  if (rank >= 3 && style == 0) {
    std::swap(shape[1], shape[2]);
    return marked().swap_axes(1, 2);
  }
  if (rank >= 2 && style == 1) {
    std::swap(shape[rank - 1], shape[rank - 2]);
    return marked().swap_axes(-1, -2);
  }
  if (rank >= 2 && style == 2) {
    shape[rank - 2] += 3;
    return marked().slice(-2, 0, source.dim(-2));
  }
  if (rank == 0) {
    return marked();
  }
  shape.back() *= 3;
  return marked().slice(-1, source.dim(-1), 2 * source.dim(-1));
}

}  // namespace

Execution execute(const Implementation& implementation, const Problem& problem,
                  std::optional<uint64_t> stride_seed) {
  Problem copy = problem;
  for (auto& [name, tensor] : copy.inputs) {
    const Tensor source = tensor;
    tensor = stride_seed
                 ? strided_like(source, mix(*stride_seed / kKindsOfView, name) + *stride_seed)
                 : GuardedBuffer(source.dtype(), source.shape()).tensor();
    tensor.copy_from(source);
  }
  Execution execution;
  std::vector<GuardedBuffer> buffers;
  for (const TensorSpec& spec : problem.output_specs) {
    execution.outputs[spec.name] = buffers.emplace_back(spec.dtype, spec.shape).tensor();
  }

  const auto start = std::chrono::steady_clock::now();
  execution.result = implementation.run(copy, execution.outputs);
  execution.seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  if (!execution.done()) {
    return execution;
  }

  execution.changed_input = execution.result.changed_input;
  execution.bad_write = execution.result.stray_write;
  for (const auto& [name, tensor] : problem.inputs) {
    if (!same_bits(tensor, copy.input(name))) {
      execution.changed_input = fmt::format("it changed its input '{}'", name);
    }
  }
  for (size_t i = buffers.size(); i-- > 0;) {
    const TensorSpec& spec = problem.output_specs[i];
    if (i > 0 && contains(execution.result.omitted, spec.name)) {
      execution.outputs.erase(spec.name);
    } else if (!buffers[i].guards_intact()) {
      execution.bad_write = fmt::format("it wrote outside '{}'", spec.name);
    } else if (const auto position = buffers[i].first_unwritten()) {
      execution.bad_write =
          fmt::format("{}{} was never written, or comes from memory outside the inputs", spec.name,
                      to_string(unravel(*position, spec.shape)));
    }
  }
  return execution;
}

}  // namespace attncheck
