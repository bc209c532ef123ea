#include "selftest/faults/lattice.h"

#include <algorithm>

#include "selftest/faults/kernels.h"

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

void run_axial_contract(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  const Lattice lattice(problem);
  const int64_t axis = problem.params.integer("axis");
  const int64_t length = lattice.length(axis);
  const Matrix x = load_operand(problem.input("x"), quirks);
  const Matrix kernels(problem.input("kernel"));
  const Tensor* valid = problem.find("valid");
  const bool as_dense = quirks.has(full_mask_taken_as_none) && valid != nullptr &&
                        valid->values<float>() == Presence(valid->size(), 1);
  const bool folds_in_place = quirks.has(axis_folded_without_moving) && problem.dim("rank") >= 3;
  const int64_t kernel_count = quirks.has(kernels_of_first_frame)
                                   ? std::min(kernels.rows, lattice.cells()) / length
                                   : kernels.rows / length;
  Matrix out(x.rows, x.cols);
  for (int64_t number = 0; number < x.rows / length; ++number) {
    const Line line =
        folds_in_place ? Line{number * length, 1, length} : lattice.line(axis, number);
    const Matrix kernel = kernels.row_block(number % kernel_count * length, length);
    const Presence presence = as_dense ? Presence() : lattice.presence(line);
    line.write(out, contract_line(kernel, line.read(x), presence, quirks));
  }
  store(outputs.at("out"), std::move(out), quirks);
}

}  // namespace attncheck::faults
