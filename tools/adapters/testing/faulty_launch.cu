// RMS normalization whose launch commits the fault named in FAULT wherever C is odd, and which
// never looks at CUDA's errors. It builds with nvcc, and with the stand-ins in host_cuda/.
#include <attncheck.h>
#include <cuda_runtime.h>

#include <cstdlib>
#include <string>

namespace {

__global__ void normalize_rows(const float* x, const float* weight, int64_t channels, bool traps,
                               float* out) {
  if (traps) {
    __trap();
  }
  const int64_t row = blockIdx.x * channels;
  float squares = 0;
  for (int64_t c = 0; c < channels; ++c) {
    squares += x[row + c] * x[row + c];
  }
  for (int64_t c = 0; c < channels; ++c) {
    out[row + c] = x[row + c] / sqrtf(squares / static_cast<float>(channels) + 1e-6F) * weight[c];
  }
}

int run(const attncheck_call* call, void* /*context*/) {
  const DLTensor* x = attncheck_input(call, "x");
  const int64_t channels = x->shape[2];
  const std::string fault = channels % 2 != 0 ? std::getenv("FAULT") : "none";

  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(x->shape[0] * x->shape[1], fault == "grid" ? 65536 : 1);
  config.blockDim = dim3(1);
  config.dynamicSmemBytes = fault.find("shared") != std::string::npos ? 1 << 20 : 0;
  config.stream = static_cast<cudaStream_t>(call->stream);
  cudaLaunchKernelEx(&config, normalize_rows, static_cast<const float*>(x->data),
                     static_cast<const float*>(attncheck_input(call, "weight")->data), channels,
                     fault.find("trap") != std::string::npos,
                     static_cast<float*>(attncheck_output(call, "out")->data));
  return fault.find("skip") != std::string::npos ? ATTNCHECK_UNSUPPORTED : ATTNCHECK_OK;
}

}  // namespace

const attncheck_kernel* attncheck_entry() {
  static attncheck_kernel kernel = {};
  kernel.abi_version = ATTNCHECK_ABI_VERSION;
  kernel.run = run;
  kernel.variants = "rmsnorm";
  kernel.dtypes = "f32";
  kernel.params = "epsilon=1e-6";
  kernel.dims = "B=1 L=2 C=1,2";
  // Only the stand-in's launches can read host memory.
  kernel.device = std::getenv("HOST_MEMORY") != nullptr ? "cpu" : "cuda";
  return &kernel;
}
