#include "selftest/faults/lattice.h"

#include <algorithm>

namespace attncheck::faults {
namespace {

using enum Fault;

float divisor(std::span<const float> weights, const Presence& presence, const Quirks& quirks) {
  float total = 0;
  float magnitude = 0;
  for (size_t j = 0; j < presence.size(); ++j) {
    if (presence[j] != 0) {
      total += weights[j];
    }
    if (presence[j] != 0 || quirks.has(guard_counts_absent_cells)) {
      magnitude += std::abs(weights[j]);
    }
  }
  const float threshold = quirks.has(guard_absolute) ? 1e-6F : 1e-3F * magnitude;
  const float size = quirks.has(guard_without_abs) ? total : std::abs(total);
  const bool cancels = quirks.has(dead_line_nan) ? size < threshold : size <= threshold;
  return cancels ? 1 : quirks.intermediate(total);
}

}  // namespace

Matrix Line::read(const Matrix& cells) const {
  Matrix line(length, cells.cols);
  for (int64_t i = 0; i < length; ++i) {
    std::copy_n(cells.row(cell(i)).begin(), cells.cols, line.row(i).begin());
  }
  return line;
}

void Line::write(Matrix& cells, const Matrix& line) const {
  for (int64_t i = 0; i < length; ++i) {
    std::copy_n(line.row(i).begin(), cells.cols, cells.row(cell(i)).begin());
  }
}

Lattice::Lattice(const Problem& problem) {
  const Shape& shape = problem.input("x").shape();
  shape_.assign(shape.end() - 1 - problem.dim("rank"), shape.end() - 1);
  if (const Tensor* valid = problem.find("valid")) {
    valid_ = valid->values<float>();
  }
}

Line Lattice::line(int64_t axis, int64_t number) const {
  const int64_t stride = row_major_strides(shape_)[axis];
  return {number / stride * stride * length(axis) + number % stride, stride, length(axis)};
}

Presence Lattice::presence(const Line& line) const {
  Presence result;
  for (int64_t i = 0; !valid_.empty() && i < line.length; ++i) {
    result.push_back(present(line.cell(i)) ? 1 : 0);
  }
  return result;
}

Matrix contract_line(const Matrix& kernel, const Matrix& line, const Presence& presence,
                     const Quirks& quirks) {
  Matrix out(line.rows, line.cols);
  std::vector<Term> terms;
  for (int64_t i = 0; i < line.rows; ++i) {
    terms.clear();
    for (int64_t j = 0; j < line.rows; ++j) {
      if (presence.empty() || presence[j] != 0 || quirks.has(absent_zeroed_only_at_first)) {
        terms.push_back({quirks.operand(kernel.at(i, j)), line.row(j).data()});
      } else if (quirks.has(absent_times_zero)) {
        terms.push_back({0, line.row(j).data()});
      }
    }
    add_terms(out.row(i), terms, quirks);
    const float total = presence.empty() ? 1 : divisor(kernel.row(i), presence, quirks);
    for (float& element : out.row(i)) {
      element = quirks.intermediate(element) / total;
    }
  }
  return as_intermediate(std::move(out), quirks);
}

}  // namespace attncheck::faults
