// The steps of a layer that treat each token by itself.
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

}  // namespace attncheck::faults
