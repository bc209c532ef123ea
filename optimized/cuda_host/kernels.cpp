// Compiles the GPU's sources for the CPU.
#include "optimized/cuda/kernels/dispatch.cu"
#include "optimized/cuda/kernels/tensor_cores.cu"
