#include <algorithm>

#include "selftest/faults/kernels.h"
#include "selftest/faults/lattice.h"

namespace attncheck::faults {

using enum Fault;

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
