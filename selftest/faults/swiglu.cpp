#include "selftest/faults/kernels.h"
#include "selftest/faults/layers.h"

namespace attncheck::faults {
namespace {

using enum Fault;

float silu(float x, const Quirks& quirks) {
  if (quirks.has(silu_overflows)) {
    return x * (std::exp(x) / (1 + std::exp(x)));
  }
  if (quirks.has(silu_cut_off) && x < -10) {
    return 0;
  }
  // Two forms, so that the exponential never overflows.
  return x >= 0 ? x / (1 + std::exp(-x)) : x * std::exp(x) / (1 + std::exp(x));
}

}  // namespace

Matrix swiglu(const Matrix& x, const Module& module) {
  const Quirks& quirks = module.quirks;
  Matrix gate = module.project(x, "gate_proj");
  Matrix up = module.project(x, "up_proj");
  if (quirks.has(gate_and_up_swapped)) {
    std::swap(gate, up);
  }
  for (size_t i = 0; i < up.values.size(); ++i) {
    up.values[i] *= quirks.intermediate(silu(gate.values[i], quirks));
  }
  if (quirks.has(channel_tail_dropped) && up.cols > 32) {
    up.paste(Matrix(up.rows, up.cols % 8), 0, up.cols / 8 * 8);
  }
  return module.project(as_intermediate(std::move(up), quirks), "down_proj");
}

void run_swiglu(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  store(outputs.at("out"), swiglu(Matrix(problem.input("x")), {problem, quirks}), quirks);
}

}  // namespace attncheck::faults
