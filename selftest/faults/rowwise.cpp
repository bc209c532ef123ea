// The layers that treat each token by itself.
#include "selftest/faults/kernels.h"
#include "selftest/faults/layers.h"

namespace attncheck::faults {
namespace {

using enum Fault;

float mean_square(std::span<const float> row, const Quirks& quirks) {
  float total = 0;
  for (const float x : row) {
    const bool overflows = quirks.has(squares_overflow_f16) && x * x > 65504;
    total += overflows ? INFINITY : x * x;
  }
  const int64_t width = std::ssize(row);
  return total / (quirks.has(mean_over_padded_width) && width > 32 ? round_up(width, 8) : width);
}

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

Matrix Module::project(const Matrix& x, const std::string& name) const {
  const Matrix weights = load_operand(problem.input(prefix + name + ".weight"), quirks);
  return product(as_operand(x, quirks), weights.transposed(), quirks);
}

Matrix unit_rms(Matrix x, float epsilon, const Quirks& quirks) {
  for (int64_t i = 0; i < x.rows; ++i) {
    const float mean = mean_square(x.row(i), quirks);
    const float rms =
        quirks.has(epsilon_outside_root) ? std::sqrt(mean) + epsilon : std::sqrt(mean + epsilon);
    for (float& element : x.row(i)) {
      element = quirks.intermediate(element / rms);
    }
  }
  return x;
}

Matrix scale_channels(Matrix x, const Matrix& weight, const Quirks& quirks) {
  for (int64_t i = 0; i < x.rows; ++i) {
    for (int64_t c = 0; c < x.cols; ++c) {
      x.at(i, c) *= weight.values[c];
    }
  }
  return as_intermediate(std::move(x), quirks);
}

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

void run_rmsnorm(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  const float epsilon = quirks.has(epsilon_ignored) ? 1e-6 : problem.params.real("epsilon");
  Matrix unit = unit_rms(Matrix(problem.input("x")), epsilon, quirks);
  store(outputs.at("out"), scale_channels(std::move(unit), Matrix(problem.input("weight")), quirks),
        quirks);
}

void run_swiglu(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  store(outputs.at("out"), swiglu(Matrix(problem.input("x")), {problem, quirks}), quirks);
}

}  // namespace attncheck::faults
