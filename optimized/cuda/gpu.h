// The `cuda` implementation, and the way onto a real GPU.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/implementation.h"
#include "optimized/cuda/device.h"

// What cudaStream_t points to. Declared here so that this header needs no toolkit.
struct CUstream_st;

namespace attncheck::cuda {

struct Context;

// That in which `cuda` runs.
const std::shared_ptr<Context>& process_context();

// Unavailable, with the reason, if there is no usable GPU. It never falls back to the CPU.
ImplementationPtr gpu_implementation();

struct GpuSearch {
  std::string name;                    // of the current GPU
  std::optional<std::string> problem;  // why the kernels cannot run
};

GpuSearch find_gpu();

// Works on the caller's stream, on the current GPU. Failed CUDA calls throw.
std::unique_ptr<Device> open_gpu(CUstream_st* stream);

// Works on a new stream, which it owns.
std::unique_ptr<Device> open_gpu();

}  // namespace attncheck::cuda
