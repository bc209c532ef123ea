#pragma once

#include "reference/formulas/common.h"
#include "reference/lattice.h"

namespace attncheck::reference {

// One line: out_i = Σ_{j present} K_ij·x_j / d_i, with d_i = 1 on a lattice without `valid`.
template <class T>
Matrix<T> contract_line(const Arithmetic<T>& m, const Matrix<T>& kernel, const Matrix<T>& x,
                        const Line& line, bool sparse) {
  if (!sparse) {
    return m.product(kernel, x);
  }
  const Matrix<T> k = kernel(Eigen::all, line.present);
  Matrix<T> d = m.row_sums(k);
  const Matrix<T> sizes = m.row_sums(each(k, [](const T& value) { return T(abs(value)); }));
  for (Index i = 0; i < d.rows(); ++i) {
    const T margin = abs(d(i, 0)) - sizes(i, 0) / 1000;
    d(i, 0) = m.guard(margin, margin <= 0 ? T(1) : d(i, 0));
  }
  const Matrix<T> weights = m.step(scale_rows(k, reciprocal(d)));
  const Matrix<T> divisors = each(d, [](const T& sum) { return T(abs(sum)); });
  const Matrix<T> lse = each(divisors, [](const T& size) { return T(log(size)); });
  return m.attended(m.product(weights, x(line.present, Eigen::all)), lse, divisors);
}

template <class T>
void axial_contract(const Arithmetic<T>& m, const Problem& problem, const TensorMap& outputs) {
  const Lattice lattice(problem);
  const std::vector<Line> lines = lattice.lines(problem.params.integer("axis"));
  const Tensor& kernels = problem.input("kernel");
  Matrix<T> x = load<T>(problem.input("x"));
  int64_t line_number = 0;
  for (int64_t frame = 0; frame < lattice.frames; ++frame) {
    for (const Line& line : lines) {
      const Matrix<T> kernel =
          load<T>(kernels.rank() == 3 ? kernels.select(0, line_number) : kernels);
      const Indices rows = lattice.rows(frame, line);
      x(rows, Eigen::all) = contract_line<T>(m, kernel, x(rows, Eigen::all), line, lattice.sparse);
      ++line_number;
    }
  }
  store(x, outputs.at("out"));
}

}  // namespace attncheck::reference
