// Softmax attention in a CUDA library, with one thread for each query: plain, and not fast.
//
//   nvcc -O2 -arch=native -shared -Xcompiler -fPIC -I PREFIX/include library.cu -o libattention.so
//   attncheck check --impl lib:./libattention.so
#include <attncheck.h>
#include <cuda_runtime.h>

namespace {

constexpr int kWidest = 128;
constexpr int kThreads = 64;

struct Attention {
  const float* q;
  const float* k;
  const float* v;
  float* out;
  int64_t rows;   // B·Hq·Lq
  int64_t group;  // query heads for each key head
  int64_t queries;
  int64_t keys;
  int64_t width;
  float scale;
  bool causal;
};

__global__ void attend(const Attention a) {
  // In 64 bits, like every offset below.
  const int64_t row = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= a.rows) {
    return;
  }
  const int64_t query = row % a.queries;
  const int64_t first_key = row / a.queries / a.group * a.keys;
  const int64_t visible = a.causal && query < a.keys ? query + 1 : a.keys;

  float top = -INFINITY;
  float sum = 0;
  float out[kWidest] = {};
  for (int64_t key = first_key; key < first_key + visible; ++key) {
    float dot = 0;
    for (int64_t c = 0; c < a.width; ++c) {
      dot += a.q[row * a.width + c] * a.k[key * a.width + c];
    }
    const float score = a.scale * dot;
    const float fade = score > top ? expf(top - score) : 1;
    top = fmaxf(top, score);
    const float weight = expf(score - top);
    sum = sum * fade + weight;
    for (int64_t c = 0; c < a.width; ++c) {
      out[c] = out[c] * fade + weight * a.v[key * a.width + c];
    }
  }
  for (int64_t c = 0; c < a.width; ++c) {
    a.out[row * a.width + c] = visible > 0 ? out[c] / sum : 0;
  }
}

int run(const attncheck_call* call, void* /*context*/) {
  // The data of these tensors is in GPU memory, and their shapes are on the host.
  const DLTensor* q = attncheck_input(call, "q");
  const DLTensor* k = attncheck_input(call, "k");
  Attention a = {};
  a.rows = q->shape[0] * q->shape[1] * q->shape[2];
  if (a.rows == 0) {
    // CUDA refuses a grid of no blocks.
    return ATTNCHECK_OK;
  }
  a.q = static_cast<const float*>(q->data);
  a.k = static_cast<const float*>(k->data);
  a.v = static_cast<const float*>(attncheck_input(call, "v")->data);
  a.out = static_cast<float*>(attncheck_output(call, "out")->data);
  a.group = q->shape[1] / k->shape[1];
  a.queries = q->shape[2];
  a.keys = k->shape[2];
  a.width = q->shape[3];
  a.scale = static_cast<float>(attncheck_parameter(call, "scale")->number);
  a.causal = attncheck_parameter(call, "causal")->number != 0;

  // The same as attend<<<blocks, kThreads, 0, stream>>>(a). attncheck waits for the stream.
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>((a.rows + kThreads - 1) / kThreads));
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(call->stream);
  const cudaError_t status = cudaLaunchKernelEx(&config, attend, a);
  if (status != cudaSuccess) {
    return attncheck_return(call, ATTNCHECK_FAILED, cudaGetErrorString(status));
  }
  return ATTNCHECK_OK;
}

}  // namespace

const attncheck_kernel* attncheck_entry() {
  static attncheck_kernel kernel = {};
  kernel.abi_version = ATTNCHECK_ABI_VERSION;
  kernel.run = run;
  kernel.device = "cuda";
  kernel.variants = "softmax";
  kernel.dtypes = "f32";
  kernel.arguments = "causal scale";
  kernel.params = "align=top_left";
  kernel.dims = "D=1..128 Dv=D";
  return &kernel;
}
