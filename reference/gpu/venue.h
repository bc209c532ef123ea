// Which oracle is to judge, and what happens when the GPU's cannot.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "reference/gpu/mirrors.h"

namespace attncheck::reference::gpu {

// By default, the CPU.
struct Venue {
  std::shared_ptr<Device> device;
  std::string obstacle;  // why there is none, though one was wanted
  Mirrors mirrors;       // the caller's tensors that are on it
  // Keeps this process's other kernels off the device, so that neither is blamed for the other's
  // fault. It may throw NotCovered, and may be empty.
  std::function<std::unique_lock<std::mutex>()> reserve;

  // As reports call the oracle that runs there.
  std::string oracle_name() const;
};

Venue venue_on(std::shared_ptr<Device> device);

// Refuses a choice other than auto, cpu, gpu and gpu-host. Empty stands for auto.
void require_known_oracle(std::string_view choice);

// The number of the GPU in a device's name, such as cuda, cuda:1 or "cuda (NVIDIA H100)".
std::optional<int> gpu_named(std::string_view device);

// `gpu` is where the kernel's tensors are, if on one. Refuses the choice gpu without a usable GPU.
Venue choose_venue(std::string_view choice, std::optional<int> gpu);

// The case is one for the CPU's oracle. The message says why.
class NotCovered : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Setback {
  std::string reason;
  bool is_failure;  // of the device or of the oracle, as opposed to a case that is not covered
};

// Runs work on the GPU. After a setback its results must not be used, and the CPU has to judge.
// Throws if the work has spoilt the GPU, since a kernel that ran there next would get the blame.
std::optional<Setback> attempt(const Venue& venue, const std::function<void()>& work);

}  // namespace attncheck::reference::gpu
