// A C++ kernel, checked in one assertion.
#include <attncheck_gtest.h>

#include <cmath>
#include <numeric>

namespace {

void rms_norm(const float* x, const float* weight, int64_t rows, int64_t channels, float epsilon,
              float* out) {
  for (int64_t row = 0; row < rows; ++row, x += channels, out += channels) {
    const float squares = std::inner_product(x, x + channels, x, 0.0F);
    const float factor = 1 / std::sqrt(squares / static_cast<float>(channels) + epsilon);
    for (int64_t c = 0; c < channels; ++c) {
      out[c] = x[c] * factor * weight[c];
    }
  }
}

TEST(RmsNorm, PassesTheGate) {
  const auto kernel = [](const attncheck_call* call) {
    const DLTensor& x = *attncheck_input(call, "x");
    rms_norm(static_cast<const float*>(x.data),
             static_cast<const float*>(attncheck_input(call, "weight")->data),
             std::reduce(x.shape, x.shape + x.ndim - 1, int64_t{1}, std::multiplies()),
             x.shape[x.ndim - 1], static_cast<float>(attncheck_parameter(call, "epsilon")->number),
             static_cast<float*>(attncheck_output(call, "out")->data));
  };
  EXPECT_TRUE(
      attncheck::passes(kernel, {.variants = "rmsnorm", .dtypes = "f32", .arguments = "epsilon"}));
}

}  // namespace
