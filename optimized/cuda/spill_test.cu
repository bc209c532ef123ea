// Must not compile. It shows that the options which guard the real kernels do stop a spill.

// 64 values are live at once, and the launch bounds leave 32 registers.
__global__ void __launch_bounds__(1024, 2) spill(volatile float* data) {
  constexpr int kCount = 64;
  float values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = data[i];
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    data[i] = values[kCount - 1 - i];
  }
}
