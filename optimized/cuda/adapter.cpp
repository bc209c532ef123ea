#include "optimized/cuda/adapter.h"

#include "optimized/common/dequantized.h"
#include "optimized/common/packing.h"
#include "optimized/common/sequences.h"
#include "optimized/cuda/device_fault.h"
#include "optimized/cuda/forward.h"
#include "optimized/cuda/paged.h"

namespace attncheck::cuda {
namespace {

DeviceTensor upload(Device& device, const Tensor& tensor) {
  // An f64 weight or state beside narrower activations enters f32 arithmetic in any case.
  const DType dtype = tensor.dtype() == DType::f64 ? DType::f32 : tensor.dtype();
  DeviceTensor copy = allocate(device, dtype, tensor.shape());
  if (tensor.size() > 0) {
    const Tensor packed = tensor.cast(dtype).contiguous();
    device.upload(copy.array.data, packed.data(), packed.byte_count());
  }
  return copy;
}

// A pool with its slots before its heads, as servers keep it, stays in that order.
DeviceTensor upload_pool(Device& device, const Tensor& pool) {
  if (!pool.swap_axes(1, 2).is_contiguous()) {
    return upload(device, pool);
  }
  DeviceTensor copy = upload(device, pool.swap_axes(1, 2));
  copy.shape = pool.shape();
  copy.heads_inside = true;
  return copy;
}

double run_on(Device& device, const Problem& problem, const TensorMap& outputs) {
  const bool paged = reads_pages(problem);
  DeviceTensors sources;
  DeviceTensors results;
  for (const auto& [name, tensor] : problem.inputs) {
    const bool is_pool = paged && (name == "k" || name == "v");
    sources[name] = is_pool ? upload_pool(device, tensor) : upload(device, tensor);
  }
  for (const auto& [name, tensor] : outputs) {
    results[name] = allocate(device, tensor.dtype(), tensor.shape());
  }
  const auto sequences = paged ? softmax_sequences(problem) : std::vector<SoftmaxSequence>();
  const double seconds = device.timed([&] {
    if (paged) {
      paged_softmax(device, problem.params, sources, results, sequences);
    } else {
      forward(device, problem.variant->name, problem.params, sources, results);
    }
  });
  for (const auto& [name, tensor] : outputs) {
    if (tensor.size() > 0) {
      device.download(tensor.data(), results[name].array.data, tensor.byte_count());
    }
  }
  return seconds;
}

class DeviceImplementation final : public Implementation {
 public:
  DeviceImplementation(Traits traits, DeviceFactory open_device)
      : Implementation(std::move(traits)), open_device_(std::move(open_device)) {}

  RunResult run(const Problem& problem, const TensorMap& outputs) const override {
    using Status = RunResult::Status;
    if (traits().unavailable) {
      return {Status::unsupported, *traits().unavailable};
    }
    if (!contains(traits().variants, problem.variant->name)) {
      return {Status::unsupported, "it does not implement " + problem.variant->name};
    }
    if (problem.has_gradients() && !contains(traits().differentiates, problem.variant->name)) {
      return {Status::unsupported,
              "it does not implement the gradients of " + problem.variant->name};
    }
    if (problem.storage == DType::f64) {
      return {Status::unsupported, "the CUDA kernels take f32, f16 and bf16, not f64"};
    }
    try {
      require_asked_for(traits(), problem);
      const std::unique_ptr<Device> device = open_device_();
      double seconds = 0;
      const auto run_one = [&](const Problem& sequence, const TensorMap& results) {
        seconds += run_on(*device, sequence, results);
      };
      dequantizing_all_but_caches(by_sequence(run_one))(problem, outputs);
      return {.seconds = seconds};
    } catch (const Unsupported& skip) {
      return {Status::unsupported, skip.what()};
    } catch (const DeviceFault& fault) {
      return {.status = Status::failed, .message = fault.what(), .kind = fault.kind()};
    } catch (const std::exception& error) {
      return {Status::failed, error.what()};
    }
  }

 private:
  DeviceFactory open_device_;
};

}  // namespace

ImplementationPtr implementation_on(Traits traits, DeviceFactory open_device) {
  traits.variants = forward_variants();
  traits.differentiates = backward_variants();
  traits.contract = Contract::strict();
  traits.keeps_promises = true;
  traits.asks_for = every_cache();
  traits.takes_stored_types = true;
  return std::make_shared<DeviceImplementation>(std::move(traits), std::move(open_device));
}

}  // namespace attncheck::cuda
